"""A ConvTranspose as an ordinary convolution, which on the CPU is about three times as fast.

Each of the `stride` phases of the result has taps of its own. The convolution computes all phases as channels, and
they are then interleaved.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from splice import transposed_window_axes

_ANY_SIZE = 1 << 20


@dataclass(frozen=True)
class Phases:
    strides: Sequence[int]
    taps: Sequence[int]
    """Those of one phase, on each axis."""
    cuts: Sequence[tuple[int, int]]
    """What the node's padding takes from each end of the result."""

    @staticmethod
    def of(kernel: Sequence[int], attributes: Mapping[str, Any]) -> Phases | None:
        """None unless all phases have as many taps, and the result is a part of what the windows cover."""
        if attributes["group"] != 1 or attributes.get("output_shape") or attributes.get("auto_pad") != "NOTSET":
            return None
        axes, _ = transposed_window_axes([_ANY_SIZE] * len(kernel), kernel, attributes)
        if any(a.dilation != 1 or a.kernel % a.stride or a.after < 0 for a in axes):
            return None
        return Phases(
            [a.stride for a in axes], [a.kernel // a.stride for a in axes], [(a.before, a.after) for a in axes]
        )

    @property
    def window(self) -> Mapping[str, Any]:
        """The convolution's attributes."""
        return {"pads": [count - 1 for count in self.taps] * 2}

    @property
    def count(self) -> int:
        return math.prod(self.strides)

    def filters(self, weights: Tensor) -> Tensor:
        """From [output, input, *kernel] to [phase and output, input, *taps]."""
        pairs = [size for pair in zip(self.taps, self.strides, strict=True) for size in pair]
        taps, phases = range(2, 2 + len(pairs), 2), range(3, 2 + len(pairs), 2)
        arranged = weights.reshape(*weights.shape[:2], *pairs).flip(tuple(taps)).permute(*phases, 0, 1, *taps)
        return arranged.flatten(0, len(phases))

    def interleaved(self, y: Tensor) -> Tensor:
        """From the convolution's result to the node's. For a channels-last signal, nothing moves."""
        batch, channels, *sizes = y.shape
        rank, outputs = len(sizes), channels // self.count
        order = [axis for i in range(1, rank + 1) for axis in (i, rank + i)]
        parts = y.movedim(1, -1).reshape(batch, *sizes, *self.strides, outputs).permute(0, *order, -1)
        whole = parts.reshape(batch, *map(math.prod, zip(sizes, self.strides, strict=True)), outputs).movedim(-1, 1)
        for axis, (before, after) in enumerate(self.cuts, 2):
            if before or after:
                whole = whole.narrow(axis, before, whole.shape[axis] - before - after)
        return whole
