"""Products, convolution, pooling, reductions and normalisations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

import splice
from splice import Unsupported, WindowAxis, window_axes
from splice_fused import primitives as p
from splice_fused.expr import RESULT, Expr
from splice_fused.lower.builder import Builder, axis_of, broadcast, constant, number, require, require_broadcast
from splice_fused.lower.rules import rule
from splice_fused.primitives import Tensor
from splice_fused.sizes import Shape

_NO_AXIS = WindowAxis(kernel=1, stride=1, dilation=1, before=0, after=0, output=1)


def _product(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    require(x.shape[-1] == y.shape[-2], f"the shapes {list(x.shape)} and {list(y.shape)} cannot be multiplied")
    shape = (*broadcast(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])
    if x.shape[-1] == 0:
        return b.map(RESULT.like(0), shape)
    return b.add(p.Product([x, y], Tensor(shape, "float32")))


@rule("MatMul")
def matmul(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    require(bool(x.shape) and bool(y.shape), "a factor has no dimensions")
    row, column = len(x.shape) == 1, len(y.shape) == 1
    z = _product(b, b.reshape(x, (1, *x.shape)) if row else x, b.reshape(y, (*y.shape, 1)) if column else y)
    return b.reshape(z, z.shape[:-2] + z.shape[-2:][row : 2 - column])


def _matrices(node: ir.Node, ctx: splice.Context) -> str | None:
    ranks = [len(value.shape) for value in node.inputs[:2] if value and value.shape is not None]
    return None if set(ranks) <= {2} else "Gemm has a kernel only for two matrices"


@rule("Gemm", since=7, check=_matrices)
def gemm(
    b: Builder, x: Tensor, y: Tensor, c: Tensor | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Tensor:
    if len(x.shape) != 2 or len(y.shape) != 2:
        raise Unsupported("Gemm has a kernel only for two matrices")
    z = _product(b, b.transpose(x, (1, 0)) if transA else x, b.transpose(y, (1, 0)) if transB else y)
    total = z.load() if alpha == 1 else z.load() * number(alpha)
    if c is not None and beta != 0:
        require_broadcast(c, z.shape)
        total += c.load() if beta == 1 else c.load() * number(beta)
    return b.map(total, z.shape)


def _one_or_two_axes(node: ir.Node, ctx: splice.Context) -> str | None:
    weights = ctx.constant(node.inputs[1]) if len(node.inputs) > 1 and node.inputs[1] else None
    if weights is not None and not weights.size:
        return "its weights are empty"
    rank = len(ctx.attributes(node)["kernel_shape"]) if weights is None else weights.ndim - 2
    return None if rank in (1, 2) else f"no kernel for {node.op_type} over {rank} spatial axes"


def _window(
    b: Builder, x: Tensor, kernel: Sequence[int], attributes: dict[str, Any]
) -> tuple[Tensor, list[WindowAxis]]:
    """The input as NCHW, and the window on its H and W."""
    require(len(x.shape) == len(kernel) + 2, f"an input of shape {list(x.shape)} does not suit a {list(kernel)} window")
    axes = window_axes(x.shape[2:], kernel, attributes)
    if max(max(axis.kernel, axis.stride, axis.dilation) for axis in axes) > 1 << 24:
        raise Unsupported("the window is too large for the kernel's address arithmetic")
    if len(axes) == 1:
        return b.reshape(x, (*x.shape[:2], 1, x.shape[2])), [_NO_AXIS, *axes]
    return x, axes


def _unwindow(b: Builder, y: Tensor, rank: int) -> Tensor:
    return y if rank == 4 else b.reshape(y, (*y.shape[:2], y.shape[3]))


def _per_channel(b: Builder, values: Tensor, shape: Shape) -> Expr:
    require(len(shape) > 1 and values.shape == shape[1:2], f"{list(values.shape)} is not one value per channel")
    return b.reshape(values, values.shape + (1,) * (len(shape) - 2)).load()


@rule("Conv", constants=[1], check=_one_or_two_axes)
def conv(b: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int, **window: Any) -> Tensor:
    assert w.constant is not None
    filters, depth, *kernel = w.constant.shape
    require((window.get("kernel_shape") or kernel) == kernel, "kernel_shape contradicts the weights")
    image, axes = _window(b, x, kernel, window)
    require(
        group > 0 and filters % group == 0 and x.shape[1] == depth * group,
        f"its input has {x.shape[1]} channels, and weights {list(w.shape)} in {group} group(s) take {depth * group}",
    )
    shape = (x.shape[0], filters, axes[0].output, axes[1].output)
    y = b.add(p.Conv([image, w], Tensor(shape, "float32"), axes, group))
    return _unwindow(b, b.map(y.load() + _per_channel(b, bias, shape)) if bias else y, len(x.shape))


def _pool(b: Builder, x: Tensor, kind: Any, window: dict[str, Any]) -> Tensor:
    image, axes = _window(b, x, window["kernel_shape"], window)
    shape = (*x.shape[:2], axes[0].output, axes[1].output)
    return _unwindow(b, b.add(p.Pool([image], Tensor(shape, "float32"), axes, kind)), len(x.shape))


@rule("MaxPool", check=_one_or_two_axes)
def max_pool(b: Builder, x: Tensor, **window: Any) -> Tensor:
    return _pool(b, x, "max", window)


@rule("AveragePool", check=_one_or_two_axes)
def average_pool(b: Builder, x: Tensor, *, count_include_pad: int = 0, **window: Any) -> Tensor:
    return _pool(b, x, "padded_mean" if count_include_pad else "mean", window)


def _reduce(b: Builder, x: Tensor, axes: Sequence[int], kind: Any) -> Tensor:
    shape = tuple(1 if axis in axes else dim for axis, dim in enumerate(x.shape))
    return b.add(p.Reduce([x], Tensor(shape, "float32"), axes, kind)) if axes else x


def _reduction(op_type: str, kind: str) -> None:
    @rule(op_type, sizes=[1])
    def lower(
        b: Builder, x: Tensor, axes: Tensor | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Tensor:
        chosen = sorted({axis_of(axis, len(x.shape)) for axis in b.ints(axes)}) if axes else []
        chosen = chosen if chosen or noop_with_empty_axes else list(range(len(x.shape)))
        y = _reduce(b, x, chosen, kind)
        return y if keepdims else b.reshape(y, [dim for axis, dim in enumerate(x.shape) if axis not in chosen])


for _kind in ("Sum", "Mean", "Max", "Min"):
    _reduction(f"Reduce{_kind}", _kind.lower())
rule("GlobalAveragePool")(lambda b, x: _reduce(b, x, range(2, len(x.shape)), "mean"))
rule("GlobalMaxPool")(lambda b, x: _reduce(b, x, range(2, len(x.shape)), "max"))


def _normalize(b: Builder, x: Tensor, axes: Sequence[int], kind: Any, epsilon: float = 0) -> Tensor:
    return b.add(p.Normalize([x], Tensor(x.shape, "float32"), axes, kind, epsilon))


def _softmax(b: Builder, x: Tensor, axis: int, kind: str) -> Tensor:
    """Before opset 13 the axis and all those after it count as one."""
    axis = axis_of(axis, len(x.shape))
    return _normalize(b, x, range(axis, len(x.shape) if b.version < 13 else axis + 1), kind)


rule("Softmax")(lambda b, x, *, axis: _softmax(b, x, axis, "softmax"))
rule("LogSoftmax")(lambda b, x, *, axis: _softmax(b, x, axis, "log_softmax"))


def _stashes_float(node: ir.Node, ctx: splice.Context) -> str | None:
    return None if ctx.attributes(node)["stash_type"] == ir.DataType.FLOAT else "its stash_type is not float"


@rule("LayerNormalization", check=_stashes_float)
def layer_normalization(
    b: Builder, x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int, epsilon: float, stash_type: int
) -> Tensor:
    for each in filter(None, (scale, bias)):
        require_broadcast(each, x.shape)
    y = _normalize(b, x, range(axis_of(axis, len(x.shape)), len(x.shape)), "layer", epsilon).load() * scale.load()
    return b.map(y + bias.load() if bias else y, x.shape)


@rule("InstanceNormalization")
def instance_normalization(b: Builder, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    factor, shift = _per_channel(b, scale, x.shape), _per_channel(b, bias, x.shape)
    return b.map(_normalize(b, x, range(2, len(x.shape)), "layer", epsilon).load() * factor + shift, x.shape)


def _inference_only(node: ir.Node, ctx: splice.Context) -> str | None:
    attributes = ctx.attributes(node)
    if attributes.get("training_mode") or not attributes.get("spatial", 1) or any(v.name for v in node.outputs[1:]):
        return "BatchNormalization has a kernel only for inference with one mean per channel"
    return None


@rule("BatchNormalization", since=7, constants=[1, 4], check=_inference_only)
def batch_normalization(
    b: Builder, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float, **_: Any
) -> Tensor:
    assert scale.constant is not None and variance.constant is not None
    require(scale.shape == variance.shape, "its scale and variance differ in shape")
    if len(x.shape) < 2:
        raise Unsupported("BatchNormalization has no kernel for an input without a channel axis")
    with np.errstate(all="ignore"):
        factor = constant(scale.constant / np.sqrt(variance.constant + np.float32(epsilon)))
    centred = x.load() - _per_channel(b, mean, x.shape)
    return b.map(centred * _per_channel(b, factor, x.shape) + _per_channel(b, bias, x.shape), x.shape)
