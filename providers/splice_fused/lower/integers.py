"""Products and convolutions of bytes, whose int32 sums are exact.

Weights are centred on their zero points at load time. Where the CPU multiplies bytes, the left factor stays bytes, and
its zero point times each column's sum is taken off afterwards. Otherwise it is centred too, in 16 bits.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from splice import Unsupported, reading
from splice_fused import primitives as p
from splice_fused.expr import INTEGER_RESULT, Expr
from splice_fused.generate.depthwise import MAX_TAPS
from splice_fused.lower.builder import Builder, broadcast, constant, contents, require, require_broadcast
from splice_fused.lower.rules import BYTES
from splice_fused.lower.windows import convolve, per_channel
from splice_fused.primitives import Tensor
from splice_fused.sizes import product, same

_EXACT_AS_FLOATS = 256  # So many products of two bytes stay below 2**24.
_MIN_PAIRED = 8  # A shorter run of the depth would be mostly padding.
_ZERO = INTEGER_RESULT.like(0)


class Factor(NamedTuple):
    """Constant weights, ready for a product."""

    centred: Tensor
    sums: Tensor
    """The sum of the weights of each column or filter."""
    left: str
    """The type that the left factor must have."""


def factor(b: Builder, weights: Tensor, zero: Tensor | None, *, columns: int, depth: int) -> Factor:
    """The weights as a factor. `columns` is the axis of the zero points, and `depth` that along which words lie."""
    assert weights.constant is not None
    require(weights.dtype in BYTES, f"its weights must be bytes, but are {weights.dtype}")
    zeros = contents(zero).reshape(-1) if zero else np.zeros(1, np.int8)
    require(len(zeros) in (1, weights.shape[columns]), "its zero points do not match the weights")
    centred = weights.constant
    if zeros.any() or weights.dtype != "int8":
        centred = contents(weights).astype(np.int16) - zeros.reshape(-1, *[1] * (len(weights.shape) - 1 - columns))
        centred = centred.astype(np.int8) if -128 <= centred.min() <= centred.max() <= 127 else centred
    with reading(centred):
        sums = centred.sum(tuple(axis for axis in range(centred.ndim) if axis != columns), np.int32)
        return Factor(constant(centred), constant(sums), _left_type(np.moveaxis(centred, depth, 0), b.byte_products))


def _left_type(weights: NDArray[Any], byte_products: str) -> str:
    """The narrowest type that the CPU multiplies exactly by these weights, whose first axis is the depth."""
    if weights.dtype != np.int8 or not byte_products:
        return "int16"
    if byte_products == "pairs":  # 255 times two neighbours of one sign must fit 16 bits.
        fits = len(weights) >= _MIN_PAIRED and np.abs(weights[:-1:2].astype(np.int16) + weights[1::2]).max() <= 128
        return "uint8" if fits else "int16"
    return "int8" if byte_products == "signed_quads" else "uint8"


def _converted(b: Builder, x: Tensor, zero: Expr, dtype: str) -> tuple[Tensor, Expr]:
    """The bytes x as numbers of another type that stand for the same values, and their zero point as an int32."""
    require(x.dtype in BYTES, f"its factors must be bytes, but one is {x.dtype}")
    if dtype == x.dtype:
        return x, zero
    if dtype in BYTES:
        offset = 128 if dtype == "uint8" else -128
        return b.map((x.load().cast("int32") + offset).cast(dtype)), zero + offset
    return b.map((x.load().cast("int32") - b.operand(zero)).cast(dtype), x.shape), _ZERO


def _finished(b: Builder, raw: Tensor, zero: Expr, sums: Expr, bias: Expr | None) -> Tensor:
    """The product plus the bias, less what the left factor's zero point has added to it."""
    if zero is _ZERO:
        return b.map(raw.load() + bias, raw.shape) if bias else raw
    return b.map(raw.load() + b.operand((bias or _ZERO) - zero * sums), raw.shape)


def by_row(b: Builder, parameter: Tensor, a: Tensor) -> Expr:
    """A scale or a zero point of a left factor: one in all, or one for each row."""
    if same(product(parameter.shape), 1):
        return b.scalar(parameter)
    column = b.reshape(parameter, (*parameter.shape, 1)) if len(parameter.shape) == 1 else parameter
    require_broadcast(column, (*a.shape[:-1], 1))
    return column.load()


def exact_product(
    b: Builder, a: Tensor, w: Tensor, a_zero: Tensor | None, w_zero: Tensor | None, bias: Expr | None = None
) -> Tensor:
    """(a - a_zero) @ (w - w_zero) + bias."""
    if len(a.shape) < 2 or len(w.shape) < 2 or product(w.shape) == 0:
        raise Unsupported("integer products have a kernel only for matrices that are not empty")
    require(a.shape[-1] == w.shape[-2], f"the shapes {list(a.shape)} and {list(w.shape)} cannot be multiplied")
    output = Tensor((*broadcast(a.shape[:-2], w.shape[:-2]), a.shape[-2], w.shape[-1]), "int32")
    zero = by_row(b, a_zero, a).cast("int32") if a_zero else _ZERO
    if len(w.shape) == 2 and w.constant is not None and (w_zero is None or w_zero.constant is not None):
        # Fed axes or sizes can make another matrix of the same constant.
        form = [(x.constant.shape, x.constant.strides) for x in (w, w_zero) if x and x.constant is not None]
        right = b.once(f"factor {form}", lambda: factor(b, w, w_zero, columns=1, depth=0))
        left, zero = _converted(b, a, zero, right.left)
        raw = b.add(p.Product([left, right.centred], output, epilogue=INTEGER_RESULT))
        return _finished(b, raw, zero, right.sums.load(), bias)
    if w_zero:
        require_broadcast(w_zero, (*w.shape[:-2], 1, w.shape[-1]))
    left, _ = _converted(b, a, zero, "int16")
    centred, _ = _converted(b, w, w_zero.load().cast("int32") if w_zero else _ZERO, "int16")
    if w.shape[-2] % 2 != 0:
        left, centred = b.padded(left, len(a.shape) - 1, 0, 1), b.padded(centred, len(w.shape) - 2, 0, 1)
    return _finished(b, b.add(p.Product([left, centred], output, epilogue=INTEGER_RESULT)), _ZERO, _ZERO, bias)


def exact_convolution(
    b: Builder,
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None,
    w_zero: Tensor | None,
    bias: Tensor | None,
    window: dict[str, Any],
) -> Tensor:
    """x - x_zero convolved with the constant w - w_zero, plus the bias."""
    assert w.constant is not None
    filters, depth, *kernel = w.constant.shape
    right = b.once("factor", lambda: factor(b, w, w_zero, columns=0, depth=1))
    dtype = right.left
    if depth == 1 and filters == window.get("group", 1) > 1:  # The depthwise kernels sum floats.
        dtype = x.dtype if kernel[-1] <= MAX_TAPS else "float32"
        dtype = dtype if math.prod(kernel) <= _EXACT_AS_FLOATS else "int16"
    image, zero = _converted(b, x, b.scalar(x_zero).cast("int32") if x_zero else _ZERO, dtype)
    if dtype == "float32":
        floats = convolve(b, image, Tensor(w.shape, dtype, right.centred.constant), window)
        raw = b.map(floats.load().cast("int32"))
    else:
        raw = convolve(b, image, right.centred, window, padding=b.operand(zero.cast(dtype)).payload)
    shift = per_channel(b, bias, raw.shape) if bias else None
    return _finished(b, raw, zero, per_channel(b, right.sums, raw.shape), shift)
