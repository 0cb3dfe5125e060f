"""Convolutions with constant weights: what follows them folded in, their geometry worked out once, and packed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from onnx_ir import Value
from torch import Tensor

import splice
from splice.errors import InvalidArgument
from splice_torch import onednn
from splice_torch.calls import Call, changed, sole_readers
from splice_torch.memory import CPU, from_array
from splice_torch.ops import conv
from splice_torch.options import Options
from splice_torch.table import Kind, Traits
from splice_torch.types import declared_type
from splice_torch.weights import Weight

_ANY_SIZE = 1 << 30

Array = NDArray[Any]


@dataclass
class _Affine:
    """What becomes of a convolution's result: each channel times `scale`, plus `shift`."""

    scale: Array
    shift: Array
    calls: list[Call] = field(default_factory=list)
    """Those that it stands for."""


def prepared(
    calls: Sequence[Call], outputs: Sequence[Value], ctx: splice.Context, options: Options, folding: bool
) -> list[Call]:
    readers = sole_readers(calls, outputs) if folding else {}
    changes: dict[Call, Call | None] = {}
    for call in calls:
        if call.operator != "Conv" or not (arrays := _constants(call, ctx)):
            continue
        dtype, (weights, *bias) = call.floats or declared_type(call.values[0]), arrays
        if dtype is None or (options.device.type == "cpu" and dtype == torch.float16 and not onednn.has_type(dtype)):
            continue
        with splice.reading(weights):
            shift = bias[0].astype(np.float64) if bias else np.zeros(len(weights))
            affine = _Affine(np.ones(len(weights)), shift)
            if weights.dtype == np.float32:
                affine = _followed(affine, call, weights, dtype, readers, ctx)
        try:
            changes[call] = _call(call, arrays, affine, dtype, ctx, options)
        except InvalidArgument:  # The operator tells of bad attributes when it runs.
            continue
        changes |= dict.fromkeys(affine.calls)
    return changed(calls, changes)


def _constants(call: Call, ctx: splice.Context) -> list[Array] | None:
    """The weights and the bias, if they are constants that fit the node."""
    arrays = [array for value in call.values[1:] if (array := ctx.constant(value)) is not None]
    if len(arrays) < len(call.values) - 1 or not arrays:
        return None
    (weights, *bias), attributes = arrays, ctx.attributes(call.node)
    kernel, group = list(weights.shape[2:]), attributes.get("group", 1)
    fits = 1 <= len(kernel) <= 3 and weights.size and list(attributes.get("kernel_shape") or kernel) == kernel
    fits = fits and group > 0 and len(weights) % group == 0 and all(each.shape == weights.shape[:1] for each in bias)
    return arrays if fits else None


def _followed(
    affine: _Affine, call: Call, weights: Array, dtype: torch.dtype, readers: Mapping[Value, Call], ctx: splice.Context
) -> _Affine:
    """Take in the calls after the convolution that only scale and shift its channels, while all stays in range."""
    while (reader := readers.get(call.outputs[0])) and (step := _step(reader, call.outputs[0], weights, ctx)):
        with np.errstate(all="ignore"):
            scale, shift = affine.scale * step[0], affine.shift * step[0] + step[1]
            largest = np.abs([*(scale * np.abs(weights).reshape(len(scale), -1).max(1)), *shift]).max()
        if not largest <= torch.finfo(dtype).max:
            break
        affine, call = _Affine(scale, shift, [*affine.calls, reader]), reader
    return affine


def _step(call: Call, x: Value, weights: Array, ctx: splice.Context) -> tuple[Any, Any] | None:
    """The scale and the shift that the call applies to each channel of x, if that is all that it does."""
    others = [ctx.constant(value) for value in call.values if value is not x]
    arrays = [each.astype(np.float64) for each in others if each is not None and each.size <= len(weights)]
    if call.fused or call.node.domain or len(arrays) < len(others):
        return None
    if call.operator in ("Add", "Mul"):
        shape = (1,) * (weights.ndim - arrays[0].ndim) + arrays[0].shape
        if len(shape) > weights.ndim or arrays[0].size != shape[1] or shape[1] not in (1, len(weights)):
            return None
        return (1, arrays[0].ravel()) if call.operator == "Add" else (arrays[0].ravel(), 0)
    if call.operator == "BatchNormalization" and call.inputs[0] is x and len(call.outputs) == 1:
        attributes = ctx.attributes(call.node)
        if not attributes.get("training_mode") and all(each.shape == weights.shape[:1] for each in arrays):
            scale, bias, mean, variance = arrays
            with np.errstate(all="ignore"):
                factor = scale / np.sqrt(variance + attributes["epsilon"])
                return factor, bias - mean * factor
    return None


def _call(
    call: Call, arrays: Sequence[Array], affine: _Affine, dtype: torch.dtype, ctx: splice.Context, options: Options
) -> Call:
    attributes, device, shape = ctx.attributes(call.node), options.device, arrays[0].shape
    group, kernel = attributes.get("group", 1), shape[2:]
    usual = conv.geometry([_ANY_SIZE] * len(kernel), kernel, attributes)
    follows_sizes = str(attributes.get("auto_pad")).startswith("SAME") and max(usual.strides) > 1
    by_onednn = device == CPU and onednn.has_type(dtype)

    is_packed = by_onednn and not options.compile  # A compiled graph cannot take oneDNN's own tensors.

    def filters() -> Tensor | onednn.Filters:
        weights = from_array(arrays[0])
        if affine.calls:
            weights = weights * torch.from_numpy(affine.scale).reshape(-1, *[1] * (weights.ndim - 1))
        weights = conv.as_image(weights).to(device, dtype, copy=True)
        return onednn.Filters(weights.contiguous()) if is_packed else conv.channels_last(weights)

    core: Callable[..., Tensor] = onednn.convolve if by_onednn else conv.convolve

    def run(x: Tensor, weights: Any, bias: Tensor | None, **finishing: str) -> Tensor:
        conv.check_input(x, shape, group)
        geometry = conv.geometry(x.shape[2:], kernel, attributes) if follows_sizes else usual
        if device == CPU:
            geometry.reserve(x, shape)
        return geometry.apply(partial(core, **finishing) if finishing else core, x, weights, bias, group)

    folded = [ctx.constant(value) for each in affine.calls for value in each.values]
    sources = [*arrays, *folded]
    form = dtype, repr(attributes), *(repr((each.operator, ctx.attributes(each.node))) for each in affine.calls)
    bias = Weight(sources, ("bias", form), partial(torch.tensor, affine.shift, dtype=dtype, device=device))
    return replace(
        call,
        function=run,
        traits=Traits(Kind.HEAVY),
        inputs=[call.inputs[0], Weight(sources, form, filters), bias if len(arrays) > 1 or affine.calls else None],
        outputs=[call, *affine.calls][-1].outputs,
        fused=True,
        takes_gelu=is_packed,
    )
