"""Nodes between DequantizeLinear and QuantizeLinear, computed on the integers themselves.

Each function here takes what the operator's rule takes, and gives None if it does not apply. The floats that it looks
through remain for any other reader, and are dropped if there is none.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from splice_fused import primitives as p
from splice_fused.expr import Expr
from splice_fused.lower.builder import Builder, Quantity, contents, require_broadcast
from splice_fused.lower.integers import exact_convolution, exact_product
from splice_fused.lower.quantize import dequantize, quantize, requantized, spread
from splice_fused.lower.rules import BYTES
from splice_fused.lower.windows import max_pool, per_channel
from splice_fused.primitives import Tensor

_MAX_VIEWS = 8  # That are looked through, between a DequantizeLinear and its reader.
_MAX_DEPTH = 1 << 14  # So many products of two bytes, and a bias of up to _MAX_BIAS, fit an int32.
_MAX_BIAS = 1 << 30


def _is_plain(scale: Tensor, zero: Tensor | None) -> bool:
    """Whether they are single constants, and the scale is positive and far from the limits of a float."""
    if not all(each.constant is not None and each.constant.size == 1 for each in filter(None, (scale, zero))):
        return False
    return 1e-15 < contents(scale).item() < 1e15


def _activation(b: Builder, x: Tensor, views: int = 0) -> Quantity | None:
    """The bytes that x is made of, if they share a plain scale."""
    if quantity := b.dequantized.get(x):
        return quantity if quantity.numbers.dtype in BYTES and _is_plain(quantity.scale, quantity.zero) else None
    view = b.producer(x)
    if not isinstance(view, p.Reshape | p.Transpose | p.Slice) or views == _MAX_VIEWS:
        return None
    if quantity := _activation(b, view.inputs[0], views + 1):
        moved = replace(view, inputs=[quantity.numbers], output=Tensor(x.shape, quantity.numbers.dtype))
        return quantity._replace(numbers=b.add(moved))
    return None


def _weights(b: Builder, w: Tensor, columns: int) -> Quantity | None:
    """The constant bytes that w is made of, if they have one scale in all or for each index of the axis `columns`."""
    quantity = b.dequantized.get(w)
    if not quantity or w.constant is None or quantity.numbers.dtype not in BYTES or w.constant.ndim < 2:
        return None
    if not 0 < w.constant.size <= _MAX_DEPTH * w.constant.shape[columns]:
        return None
    scales = np.abs(contents(quantity.scale))
    single = scales.size == 1 and (quantity.zero is None or contents(quantity.zero).size == 1)
    along = single or quantity.axis % w.constant.ndim == columns
    return quantity if along and scales.max() < 1e15 else None


def _integer_bias(b: Builder, bias: Tensor | None, x: Quantity, w: Quantity, count: Any) -> Tensor | None:
    """The bias as `count` integers, if its scale is that of the product, as quantisers make it."""
    quantity = bias and b.dequantized.get(bias)
    if (
        not quantity
        or quantity.numbers.shape != (count,)
        or any(each and each.constant is None for each in quantity[:3])
    ):
        return None
    if quantity.numbers.dtype != "int32" or (quantity.zero and contents(quantity.zero).any()):
        return None
    wanted = contents(x.scale).item() * contents(w.scale).reshape(-1)
    matches = np.allclose(contents(quantity.scale).reshape(-1), wanted, rtol=2e-7, atol=0)
    return quantity.numbers if matches and np.abs(contents(quantity.numbers).astype(int)).max() < _MAX_BIAS else None


def _scaled(b: Builder, total: Tensor, scale: Expr) -> Tensor:
    y = b.map(total.load().cast("float32") * b.operand(scale), total.shape)
    b.scaled[y] = total, scale
    return y


def _conv(b: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None, **window: Any) -> Tensor | None:
    if not (weights := _weights(b, w, 0)) or not (image := _activation(b, x)):
        return None
    whole = _integer_bias(b, bias, image, weights, w.shape[0])
    total = exact_convolution(b, image.numbers, weights.numbers, image.zero, weights.zero, whole, window)
    y = _scaled(b, total, b.scalar(image.scale) * spread(b, weights.scale, total, 1))
    return b.map(y.load() + per_channel(b, bias, y.shape)) if bias and not whole else y


def _product(b: Builder, x: Tensor, w: Tensor, bias: Tensor | None, transposed: bool) -> Tensor | None:
    if len(x.shape) < 2 or len(w.shape) != 2:
        return None
    if not (weights := _weights(b, w, 0 if transposed else 1)) or not (rows := _activation(b, x)):
        return None
    matrix = b.transpose(weights.numbers, (1, 0)) if transposed else weights.numbers
    whole = _integer_bias(b, bias, rows, weights, matrix.shape[1])
    total = exact_product(b, rows.numbers, matrix, rows.zero, weights.zero, whole.load() if whole else None)
    y = _scaled(b, total, b.scalar(rows.scale) * spread(b, weights.scale, total, -1))
    if bias is None or whole:
        return y
    require_broadcast(bias, y.shape)
    return b.map(y.load() + bias.load(), y.shape)


def _matmul(b: Builder, x: Tensor, w: Tensor) -> Tensor | None:
    return _product(b, x, w, None, transposed=False)


def _gemm(
    b: Builder, x: Tensor, w: Tensor, c: Tensor | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Tensor | None:
    plain = alpha == beta == 1 and not transA and len(x.shape) == 2
    return _product(b, x, w, c, bool(transB)) if plain else None


def _max_pool(b: Builder, x: Tensor, **window: Any) -> Tensor | None:
    """The largest byte stands for the largest float. A window that holds only padding has neither."""
    if any(step > 1 for step in window.get("dilations") or ()):
        return None
    if max(window.get("pads") or [0]) >= min(window["kernel_shape"]) or not (image := _activation(b, x)):
        return None
    return dequantize(b, max_pool(b, image.numbers, **window), image.scale, image.zero)


def _quantize(b: Builder, x: Tensor, scale: Tensor, zero: Tensor | None = None, **options: Any) -> Tensor | None:
    if not _is_plain(scale, zero):
        return None
    dtype = zero.dtype if zero else "int8" if options.get("output_dtype") == ir.DataType.INT8 else "uint8"
    if x in b.scaled:
        return requantized(b, *b.scaled[x], scale, zero, dtype)
    if isinstance(concat := b.producer(x), p.Concat):  # Each part is then written as bytes.
        parts = [_part(b, part, scale, zero, dtype, options) for part in concat.inputs]
        return b.concat(parts, concat.axis)
    return _unchanged(b, x, scale, zero, dtype)


def _part(b: Builder, x: Tensor, scale: Tensor, zero: Tensor | None, dtype: str, options: dict[str, Any]) -> Tensor:
    return _unchanged(b, x, scale, zero, dtype) or quantize(b, x, scale, zero, **options)


def _unchanged(b: Builder, x: Tensor, scale: Tensor, zero: Tensor | None, dtype: str) -> Tensor | None:
    """The bytes that x is made of, if quantising it would give them back."""
    source = _activation(b, x)
    if source is None or source.numbers.dtype != dtype:
        return None
    before, after = ([contents(each).item() if each else 0 for each in pair] for pair in (source[1:3], (scale, zero)))
    return source.numbers if before == after else None


IN_INTEGERS: dict[str, Callable[..., Tensor | None]] = {
    "Conv": _conv,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "MaxPool": _max_pool,
    "QuantizeLinear": _quantize,
}
