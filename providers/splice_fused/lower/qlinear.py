"""onnxruntime's operators on quantised tensors. Each dequantises, computes and quantises, all within registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

import splice
from splice import Unsupported
from splice_fused import primitives as p
from splice_fused.lower import windows
from splice_fused.lower.builder import Builder, axis_of, constant, require, with_absent
from splice_fused.lower.elementwise import leaky_relu
from splice_fused.lower.quantize import dequantize, qlinear_conv, quantize
from splice_fused.lower.rules import BYTES, FLOAT, MICROSOFT, rule
from splice_fused.primitives import Tensor
from splice_fused.sizes import product

_rule = partial(rule, dtypes=BYTES, domain=MICROSOFT)


def _floats(b: Builder, x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return dequantize(b, x, _single(b, scale), zero and _single(b, zero))


def _bytes(b: Builder, y: Tensor, dtype: str, scale: Tensor, zero: Tensor | None) -> Tensor:
    """y quantised to the zero point's type, or without one to `dtype`."""
    return quantize(b, y, _single(b, scale), _single(b, zero or constant(np.zeros((), dtype))))


def _single(b: Builder, parameter: Tensor | None) -> Tensor:
    if parameter is None or product(parameter.shape) != 1:
        raise Unsupported("no kernel for a scale or a zero point that is not one number")
    return b.reshape(parameter, ())


def _channels_first(b: Builder, function: Callable[[Tensor], Tensor], x: Tensor, channels_last: int) -> Tensor:
    rank = len(x.shape)
    if not channels_last:
        return function(x)
    require(rank > 2, "its input is no image")
    return b.transpose(function(b.transpose(x, [0, rank - 1, *range(1, rank - 1)])), [0, *range(2, rank), 1])


def _unary(b: Builder, inputs: Sequence[Any], function: Callable[[Tensor], Tensor], channels_last: int = 0) -> Tensor:
    x, scale, zero, y_scale, y_zero = with_absent(inputs, 5)
    return _bytes(b, _channels_first(b, function, _floats(b, x, scale, zero), channels_last), x.dtype, y_scale, y_zero)


def _binary(op: str, b: Builder, inputs: Sequence[Any]) -> Tensor:
    given = with_absent(inputs, 8)
    y = _floats(b, *given[:3]).load().apply(op, _floats(b, *given[3:6]).load())
    return _bytes(b, b.map(y), given[0].dtype, *given[6:])


@_rule("QLinearAdd", max_inputs=8)
def add(b: Builder, *inputs: Any) -> Tensor:
    return _binary("add", b, inputs)


@_rule("QLinearMul", max_inputs=8)
def multiply(b: Builder, *inputs: Any) -> Tensor:
    return _binary("mul", b, inputs)


@_rule("QLinearSigmoid", max_inputs=5)
def sigmoid(b: Builder, *inputs: Any) -> Tensor:
    """Computed for each of the 256 bytes, and then looked up."""
    x, *parameters = inputs
    every_byte = constant(np.arange(256, dtype=np.uint8).view(x.dtype))
    table = _unary(b, [every_byte, *parameters], lambda x: b.map(x.load().apply("sigmoid")))
    return b.add(p.Lookup([table, x], Tensor(x.shape, table.dtype)))


@_rule("QLinearLeakyRelu", max_inputs=5)
def leaky(b: Builder, *inputs: Any, alpha: float) -> Tensor:
    return _unary(b, inputs, lambda x: b.map(leaky_relu(x.load(), alpha=alpha)))


@_rule("QLinearSoftmax", max_inputs=5)
def softmax(b: Builder, *inputs: Any, axis: int, opset: int) -> Tensor:
    rank = len(inputs[0].shape)
    axis = axis_of(axis, rank)
    return _unary(b, inputs, lambda x: b.normalize(x, range(axis, rank if opset < 13 else axis + 1), "softmax"))


def _standard_means(node: ir.Node, ctx: splice.Context) -> str | None:
    attributes = ctx.attributes(node)
    if attributes["ceil_mode"] and attributes["count_include_pad"]:
        return "no kernel for a mean that counts what ceil_mode adds"
    return windows.up_to_three_axes(None)(node, ctx)


@_rule("QLinearAveragePool", max_inputs=5, check=_standard_means)
def average_pool(b: Builder, *inputs: Any, channels_last: int, **window: Any) -> Tensor:
    return _unary(b, inputs, partial(windows.average_pool, b, **window), channels_last)


@_rule("QLinearGlobalAveragePool", max_inputs=5)
def global_average_pool(b: Builder, *inputs: Any, channels_last: int) -> Tensor:
    """The mean is taken of the bytes themselves."""
    x, scale, zero, y_scale, y_zero = with_absent(inputs, 5)
    mean = _channels_first(b, lambda image: b.reduce(image, range(2, len(image.shape)), "mean"), x, channels_last)
    return _bytes(b, _floats(b, mean, scale, zero), x.dtype, y_scale, y_zero)


@_rule("QLinearReduceMean", max_inputs=5)
def reduce_mean(b: Builder, *inputs: Any, axes: Sequence[int], keepdims: int) -> Tensor:
    shape = inputs[0].shape
    chosen = sorted({axis_of(axis, len(shape)) for axis in axes})
    y = _unary(b, inputs, lambda x: b.reduce(x, chosen, "mean"))
    return y if keepdims else b.reshape(y, [size for axis, size in enumerate(shape) if axis not in chosen])


@_rule("QLinearConcat", dtypes=FLOAT)
def concat(b: Builder, scale: Tensor, zero: Tensor | None = None, *inputs: Any, axis: int) -> Tensor:
    triples = [with_absent(inputs[i : i + 3], 3) for i in range(0, len(inputs), 3)]
    require(bool(triples) and all(x for x, _, _ in triples), "a tensor is missing")
    parts = [_bytes(b, _floats(b, *triple), "uint8", scale, zero) for triple in triples]
    return b.concat(parts, axis_of(axis, len(parts[0].shape)))


@_rule("QLinearWhere", dtypes=["bool"], max_inputs=9)
def where(b: Builder, condition: Tensor, *inputs: Any) -> Tensor:
    given = with_absent(inputs, 8)
    y = condition.load().where(_floats(b, *given[:3]).load(), _floats(b, *given[3:6]).load())
    return _bytes(b, b.map(y), given[0].dtype, *given[6:])


@_rule("QLinearConv", constants=[3, 5], check=windows.up_to_three_axes(3))
def conv(b: Builder, x: Tensor, *rest: Any, channels_last: int, **window: Any) -> Tensor:
    return _channels_first(b, lambda image: qlinear_conv(b, image, *rest, **window), x, channels_last)
