"""Reductions and normalisations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

import splice
from splice import Unsupported
from splice_fused import primitives as p
from splice_fused.expr import Expr
from splice_fused.lower.builder import (
    Builder,
    axis_of,
    constant,
    contents,
    require,
    require_broadcast,
    require_shape,
    with_absent,
)
from splice_fused.lower.rules import DOUBLE, MICROSOFT, NUMBERS, REALS, rule
from splice_fused.lower.windows import per_channel
from splice_fused.primitives import Tensor
from splice_fused.sizes import product


def _reduced(b: Builder, x: Tensor, axes: Sequence[int], kind: Any) -> Tensor:
    if x.dtype in REALS:
        return b.reduce(x, axes, kind)
    for axis in axes:  # Integers are few: masks and lengths.
        if x.shape[axis] == 0:
            raise Unsupported("no kernel for reducing no integers")
        x = b.slice(b.add(p.Running([x], Tensor(x.shape, x.dtype), axis, kind)), axis, x.shape[axis] - 1, 1)
    return x


def _same(x: Expr) -> Expr:
    return x


def _reduction(
    name: str, kind: str, before: Callable[[Expr], Expr] = _same, after: Callable[[Expr], Expr] = _same
) -> None:
    @rule(f"Reduce{name}", NUMBERS + DOUBLE if name in ("Sum", "Max", "Min") else REALS, sizes=[1])
    def lower(
        b: Builder, x: Tensor, axes: Tensor | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Tensor:
        chosen = sorted({axis_of(axis, len(x.shape)) for axis in b.ints(axes)}) if axes else []
        chosen = chosen if chosen or noop_with_empty_axes else list(range(len(x.shape)))
        y = _reduced(b, x if before is _same else b.map(before(x.load())), chosen, kind)
        y = y if after is _same else b.map(after(y.load()))
        return y if keepdims else b.reshape(y, [dim for axis, dim in enumerate(x.shape) if axis not in chosen])


for _kind in ("Sum", "Mean", "Max", "Min"):
    _reduction(_kind, _kind.lower())
_reduction("L1", "sum", lambda x: x.apply("abs"))
_reduction("SumSquare", "sum", lambda x: x * x)
_reduction("L2", "sum", lambda x: x * x, lambda x: x.apply("sqrt"))
rule("GlobalAveragePool")(lambda b, x: b.reduce(x, range(2, len(x.shape)), "mean"))
rule("GlobalMaxPool")(lambda b, x: b.reduce(x, range(2, len(x.shape)), "max"))


def _softmax(b: Builder, x: Tensor, axis: int, kind: str) -> Tensor:
    """Softmax or its logarithm. Before opset 13 the axis and all those after it count as one."""
    axis = axis_of(axis, len(x.shape))
    return b.normalize(x, range(axis, len(x.shape) if b.version < 13 else axis + 1), kind)


rule("Softmax", REALS)(lambda b, x, *, axis: _softmax(b, x, axis, "softmax"))
rule("LogSoftmax", REALS)(lambda b, x, *, axis: _softmax(b, x, axis, "log_softmax"))


def _stashes_float(node: ir.Node, ctx: splice.Context) -> str | None:
    return None if ctx.attributes(node)["stash_type"] == ir.DataType.FLOAT else "its stash_type is not float"


@rule("LayerNormalization", check=_stashes_float)
def layer_normalization(
    b: Builder, x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int, epsilon: float, stash_type: int
) -> Tensor:
    for each in filter(None, (scale, bias)):
        require_broadcast(each, x.shape)
    y = b.normalize(x, range(axis_of(axis, len(x.shape)), len(x.shape)), "layer", epsilon).load() * scale.load()
    return b.map(y + bias.load() if bias else y, x.shape)


@rule("InstanceNormalization")
def instance_normalization(b: Builder, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    factor, shift = per_channel(b, scale, x.shape), per_channel(b, bias, x.shape)
    return b.map(b.normalize(x, range(2, len(x.shape)), "layer", epsilon).load() * factor + shift, x.shape)


def _inference_only(node: ir.Node, ctx: splice.Context) -> str | None:
    attributes = ctx.attributes(node)
    if attributes.get("training_mode") or not attributes.get("spatial", 1) or any(v.name for v in node.outputs[1:]):
        return "BatchNormalization has a kernel only for inference with one mean per channel"
    return None


@rule("BatchNormalization", since=7, constants=[1, 4], check=_inference_only)
def batch_normalization(
    b: Builder, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float, **_: Any
) -> Tensor:
    require(scale.shape == variance.shape, "its scale and variance differ in shape")
    if len(x.shape) < 2:
        raise Unsupported("BatchNormalization has no kernel for an input without a channel axis")
    with np.errstate(all="ignore"):
        factor = constant(contents(scale) / np.sqrt(contents(variance) + np.float32(epsilon)))
    centred = x.load() - per_channel(b, mean, x.shape)
    return b.map(centred * per_channel(b, factor, x.shape) + per_channel(b, bias, x.shape), x.shape)


def position_of(b: Builder, x: Tensor, axis: int, kind: str, last: bool = False) -> Tensor:
    """The position of the maximum or minimum along an axis. A NaN counts as both."""
    if not 0 < x.shape[axis] <= 2**24:
        raise Unsupported("no kernel for positions along an empty or very long axis")
    value, places = x.load(), b.count(x.shape[axis], len(x.shape) - 1 - axis, dtype="float32")
    found = value.apply("equal", b.reduce(x, [axis], kind).load(), dtype="bool")
    found = found.apply("or", value.apply("equal", value, dtype="bool").apply("not"))
    candidates = b.map(found.where(places, -1 if last else math.inf))
    return b.map(b.reduce(candidates, [axis], "max" if last else "min").load().cast("int64"))


def _position(kind: str) -> None:
    @rule(f"Arg{kind.title()}", REALS)
    def lower(b: Builder, x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        axis = axis_of(axis, len(x.shape))
        y = position_of(b, x, axis, kind, bool(select_last_index))
        return y if keepdims else b.reshape(y, x.shape[:axis] + x.shape[axis + 1 :])


_position("max")
_position("min")


@rule("RMSNormalization")
@rule("SimplifiedLayerNormalization")
@rule("SimplifiedLayerNormalization", domain=MICROSOFT)
def rms_normalization(
    b: Builder, x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: int = 1
) -> Tensor:
    require_broadcast(scale, x.shape)
    return b.map(
        b.normalize(x, range(axis_of(axis, len(x.shape)), len(x.shape)), "rms", epsilon).load() * scale.load(), x.shape
    )


@rule("GroupNormalization", since=21)
def group_normalization(
    b: Builder, x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float, stash_type: int
) -> Tensor:
    factor, shift = per_channel(b, scale, x.shape), per_channel(b, bias, x.shape)
    require(num_groups > 0 and x.shape[1] % num_groups == 0, "its groups do not divide the channels")
    groups = b.reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups, product(x.shape[2:])))
    return b.map(b.reshape(b.normalize(groups, [2, 3], "layer", epsilon), x.shape).load() * factor + shift, x.shape)


def _only_the_sum(node: ir.Node, ctx: splice.Context) -> str | None:
    return "its statistics have no kernel" if any(v.uses() or v.is_graph_output() for v in node.outputs[1:3]) else None


def _summed(b: Builder, x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    for each in filter(None, (skip, bias)):
        require_broadcast(each, x.shape)
    return b.map(x.load() + skip.load() + bias.load() if bias else x.load() + skip.load(), x.shape)


@rule("SkipLayerNormalization", domain=MICROSOFT, outputs=None, check=_only_the_sum)
def skip_layer_normalization(
    b: Builder,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float,
) -> list[Tensor]:
    total = _summed(b, x, skip, bias)
    return [layer_normalization(b, total, scale, shift, axis=-1, epsilon=epsilon, stash_type=1), *[total] * 3]


@rule("SkipSimplifiedLayerNormalization", domain=MICROSOFT, outputs=None, check=_only_the_sum)
def skip_rms_normalization(
    b: Builder, x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float
) -> list[Tensor]:
    total = _summed(b, x, skip, bias)
    return [rms_normalization(b, total, scale, axis=-1, epsilon=epsilon), *[total] * 3]


@rule("EmbedLayerNormalization", ["int32"], domain=MICROSOFT, outputs=None)
def embed_layer_normalization(
    b: Builder, *inputs: Any, epsilon: float, mask_index_type: int | None = None
) -> list[Tensor]:
    ids, segment_ids, words, places, segments, scale, shift, mask, place_ids = with_absent(inputs, 9)
    require(
        all((words, places, scale)) and len(ids.shape) == len(words.shape) == 2, "its inputs are missing or misshapen"
    )

    def rows(table: Tensor, indices: Tensor) -> Expr:
        """The table's rows at the indices. A negative one is an error here."""
        found = b.gather(table, b.map((indices.load() < 0).where(indices.load().like(2**31 - 1), indices.load())))
        require_broadcast(found, (*ids.shape, words.shape[1]))
        return found.load()

    total = rows(words, ids) + rows(places, place_ids or b.count(ids.shape[1], dtype="int32").payload)
    summed = b.map(total + rows(segments, segment_ids) if segments and segment_ids else total)
    lengths = b.full(0, ids.shape[:1], "int32")
    if mask:
        require_shape(mask, *ids.shape)
        ones = b.map(mask.load().apply("equal", 1, dtype="bool").cast("float32"))
        lengths = b.reshape(b.map(b.reduce(ones, [1], "sum").load().cast("int32")), ids.shape[:1])
    return [layer_normalization(b, summed, scale, shift, axis=-1, epsilon=epsilon, stash_type=1), lengths, summed]
