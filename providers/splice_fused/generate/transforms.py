"""Winograd's transforms of weights, inputs and outputs, in floats or exactly in integers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice_fused.generate.typed import Val

MAX_EXACT_INPUT = 255  # The size of a byte less its zero point.

Load = Callable[[int, int], Val]
Store = Callable[[int, int, Val], None]


@dataclass(frozen=True)
class Transform:
    """F(`size`, 3), which evaluates at 0, at ±1 or at two other pairs of points, and at infinity.

    An `exact` one takes inputs up to MAX_EXACT_INPUT, which then fit 16 bits. Its weights are scaled up to whole
    numbers, and the sums, which may wrap around in 32 bits, are scaled back at the end.
    """

    size: int
    exact: bool

    @property
    def span(self) -> int:
        """The side of an input tile."""
        return self.size + 2

    @property
    def _points(self) -> tuple[float, float]:
        """F(4,3)'s. In floats these lose a third as much precision as 1 and 2, and their powers are exact."""
        return (1, 2) if self.exact else (0.625, 1.5)

    @property
    def scale_bits(self) -> int:
        """The high bits of an exact output that the scaling takes up."""
        return 2 if self.size == 2 else 6

    def weights(self) -> NDArray[Any]:
        """The matrix that takes the nine weights of a window to the points of a tile."""
        a, b = self._points
        points = np.array([0, 1, -1] if self.size == 2 else [0, a, -a, b, -b])
        scales = [np.prod(np.delete(point - points, i)) for i, point in enumerate(points)]
        line = np.array([*([1, x, x * x] / scale for x, scale in zip(points, scales, strict=True)), [0, 0, 1]])
        if self.exact:  # Times 24, the last of F(4,3) would not fit 16 bits. `_output` doubles it.
            line = np.rint(line * (2 if self.size == 2 else np.c_[[24, 24, 24, 24, 24, 12]]))
        return np.kron(line, line)

    def inputs(self, load: Load, store: Store) -> None:
        """Take a tile's pixels to the points."""
        self._both_ways(self._input, load, store)

    def outputs(self, load: Load, store: Store) -> None:
        """Take the sums at the points to the tile's outputs."""

        def scaled_back(y: int, x: int, value: Val) -> None:
            if self.size == 4:  # 24 * 24 is 9 * 64, and an odd factor has an inverse.
                value *= pow(9, -1, 2**32)
            store(y, x, value >> self.scale_bits)

        self._both_ways(self._output, load, scaled_back if self.exact else store)

    def _both_ways(self, transform: Callable[[Sequence[Val]], list[Val]], load: Load, store: Store) -> None:
        """Transform a square of vectors along its columns, and then along its rows."""
        columns = [transform([load(y, x) for y in range(self.span)]) for x in range(self.span)]
        for y, row in enumerate(zip(*columns, strict=True)):
            for x, value in enumerate(transform(row)):
                store(y, x, value)

    def _input(self, d: Sequence[Val]) -> list[Val]:
        """One row or column of an input tile at the points: B transposed times d."""
        if self.size == 2:
            return [d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]]
        a, b = self._points
        a2, b2 = a * a, b * b
        result = [d[0].fma(a2 * b2, d[2].fma(-a2 - b2, d[4]))]
        for point, other in ((a, b2), (b, a2)):
            even, odd = d[2].fma(-other, d[4]), d[1].fma(-other, d[3])
            result += [odd.fma(point, even), odd.fma(-point, even)]
        return [*result, d[1].fma(a2 * b2, d[3].fma(-a2 - b2, d[5]))]

    def _output(self, m: Sequence[Val]) -> list[Val]:
        """One row or column of outputs from the products at the points: A transposed times m."""
        even, odd = m[1] + m[2], m[1] - m[2]
        if self.size == 2:
            return [m[0] + even, odd + m[3]]
        a, b = self._points
        far_even, far_odd = m[3] + m[4], m[3] - m[4]
        return [
            m[0] + even + far_even,
            odd.fma(a, far_odd * b),
            even.fma(a**2, far_even * b**2),
            odd.fma(a**3, far_odd.fma(b**3, m[5] * 2 if self.exact else m[5])),
        ]
