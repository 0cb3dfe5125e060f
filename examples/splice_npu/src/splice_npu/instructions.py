"""What the chip's instructions compute. Sums are wide: float64 stands for its exact accumulators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import splice

Array = NDArray[Any]


def execute(instruction: dict[str, Any], operands: Sequence[Array]) -> Array:
    """Floats give float16. Integers give the type of the last zero point."""
    function, settings = FUNCTIONS[instruction["operator"]], instruction["settings"]
    with np.errstate(all="ignore"):
        wide = [x.astype(np.float64) for x in operands]
        if "scaling" not in instruction:
            return np.asarray(function(*wide, **settings)).astype(np.float16)
        *scalings, (scale, zero) = instruction["scaling"]
        real = function(*((x - z) * s for x, (s, z) in zip(wide, scalings, strict=True)), **settings)
        steps = np.rint((np.maximum(real, 0) if instruction["relu"] else real) / scale) + zero
        return np.asarray(steps.clip(np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max)).astype(zero.dtype)


def _windows(image: Array, axes: Sequence[Sequence[int]], padding: float) -> Array:
    """The image as [batch, channels, *outputs, *taps]."""
    along = [splice.WindowAxis(*each) for each in axes]
    padded = np.pad(image, [(0, 0), (0, 0), *((a.before, a.after) for a in along)], constant_values=padding)
    spans = tuple((a.kernel - 1) * a.dilation + 1 for a in along)
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(range(2, image.ndim)))  # type: ignore[call-overload]
    outputs = [slice(0, a.output * a.stride, a.stride) for a in along]
    return windows[(..., *outputs, *(slice(None, None, a.dilation) for a in along))]


def _conv(image: Array, weights: Array, bias: Array | None = None, *, axes: Sequence[Sequence[int]]) -> Array:
    summed = [1, *range(-len(axes), 0)]
    result = np.tensordot(_windows(image, axes, 0), weights, (summed, summed))
    return np.moveaxis(result if bias is None else result + bias, -1, 1)


def _max_pool(image: Array, *, axes: Sequence[Sequence[int]]) -> Array:
    return _windows(image, axes, -np.inf).max(tuple(range(-len(axes), 0)))


def _gemm(a: Array, b: Array, c: Array | float = 0, *, transposed: bool) -> Array:
    return a @ (b.T if transposed else b) + c


FUNCTIONS: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Conv": _conv,
    "Gemm": _gemm,
    "MatMul": np.matmul,
    "MaxPool": _max_pool,
    "Mul": np.multiply,
    "Relu": lambda x: np.maximum(x, 0),
}
