"""Convolutions with constant weights: what follows them folded in, their geometry worked out once, and packed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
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
from splice_torch.calls import Call, changed, sole_readers
from splice_torch.memory import CPU, from_array
from splice_torch.ops import conv
from splice_torch.options import Options
from splice_torch.passes import onednn
from splice_torch.passes.phases import Phases
from splice_torch.symbols import can_look_at
from splice_torch.table import Kind, Traits
from splice_torch.types import HALVES, declared_type
from splice_torch.weights import Weight

_ANY_SIZE = 1 << 30
_HEADROOM = 16  # Most weights are smaller than the largest, and should keep their digits too.

Array = NDArray[Any]
Measure = Callable[[Tensor], tuple[conv.Geometry, int]]


@dataclass
class _Affine:
    """What becomes of a convolution's result: each channel times `scale`, plus `shift`."""

    scale: Array
    shift: Array
    calls: list[Call] = field(default_factory=list)
    """Those that it stands for."""


@dataclass(frozen=True)
class _Layer:
    call: Call
    constants: Sequence[Array]
    """The weights, and the bias if there is one."""
    dtype: torch.dtype
    phases: Phases | None
    """If it is a ConvTranspose."""

    @property
    def weights(self) -> Array:
        """[output, input, *kernel]."""
        return self.constants[0].swapaxes(0, 1) if self.phases else self.constants[0]


def prepared(
    calls: Sequence[Call], outputs: Sequence[Value], ctx: splice.Context, options: Options, folding: bool
) -> list[Call]:
    readers = sole_readers(calls, outputs) if folding else {}
    changes: dict[Call, Call | None] = {}
    for call in calls:
        with suppress(InvalidArgument):  # The operator tells of bad attributes when it runs.
            if layer := _read(call, ctx, options.device):
                affine = _followed(layer, readers, ctx)
                changes[call] = _call(layer, affine, ctx, options)
                changes |= dict.fromkeys(affine.calls)
    return changed(calls, changes)


def _read(call: Call, ctx: splice.Context, device: torch.device) -> _Layer | None:
    """The call as a layer, if its weights and its bias are constants that fit the node."""
    if call.operator not in ("Conv", "ConvTranspose"):
        return None
    arrays = [array for value in call.values[1:] if (array := ctx.constant(value)) is not None]
    dtype = call.floats or declared_type(call.values[0])
    is_emulated = device.type == "cpu" and dtype in HALVES and not onednn.has_type(dtype)
    if dtype is None or is_emulated or not arrays or len(arrays) < len(call.values) - 1 or not arrays[0].size:
        return None
    attributes, kernel = ctx.attributes(call.node), list(arrays[0].shape[2:])
    if not 1 <= len(kernel) <= 3 or list(attributes.get("kernel_shape") or kernel) != kernel:
        return None
    phases = None
    if call.operator == "ConvTranspose" and not (device == CPU and (phases := Phases.of(kernel, attributes))):
        return None
    layer, group = _Layer(call, arrays, dtype, phases), attributes.get("group", 1)
    channels = len(layer.weights)
    return layer if group > 0 and channels % group == 0 and all(b.shape == (channels,) for b in arrays[1:]) else None


def _followed(layer: _Layer, readers: Mapping[Value, Call], ctx: splice.Context) -> _Affine:
    """The bias, with the calls after the layer that only scale and shift its channels, while all stays in range."""
    call, weights, channels = layer.call, layer.weights, len(layer.weights)
    shift = layer.constants[1].astype(np.float64) if len(layer.constants) > 1 else np.zeros(channels)
    affine = _Affine(np.ones(channels), shift)
    while weights.dtype == np.float32 and (reader := readers.get(call.outputs[0])):
        stays_wide = layer.dtype in HALVES and reader.floats != layer.dtype and reader.operator != "BatchNormalization"
        if stays_wide or not (step := _step(reader, call.outputs[0], weights, ctx)):
            break
        with np.errstate(all="ignore"), splice.reading(layer.constants[0]):
            scale, shift = affine.scale * step[0], affine.shift * step[0] + step[1]
            largest = np.abs(scale * np.abs(weights).reshape(channels, -1).max(1)).max()
        limits = torch.finfo(layer.dtype)
        if not (limits.tiny * _HEADROOM <= largest <= limits.max and np.abs(shift).max() <= limits.max):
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


def _call(layer: _Layer, affine: _Affine, ctx: splice.Context, options: Options) -> Call:
    call, phases, device, attributes = layer.call, layer.phases, options.device, ctx.attributes(layer.call.node)
    shape, group = layer.weights.shape, attributes.get("group", 1)
    copies = phases.count if phases else 1
    shape = (shape[0] * copies, shape[1], *phases.taps) if phases else shape
    measure = _measuring(shape, group, phases.window if phases else attributes)
    by_onednn = device == CPU and onednn.has_type(layer.dtype)
    is_packed = by_onednn and not options.compile  # A compiled graph cannot take oneDNN's own tensors.

    def filters() -> Tensor | onednn.Filters:
        weights = from_array(layer.weights)
        if affine.calls:
            weights = weights * torch.from_numpy(affine.scale).reshape(-1, *[1] * (weights.ndim - 1))
        weights = conv.as_image(phases.filters(weights) if phases else weights).to(device, layer.dtype, copy=True)
        return onednn.Filters(weights.contiguous(), group, measure) if is_packed else conv.channels_last(weights)

    def bias() -> Tensor:
        return torch.from_numpy(np.tile(affine.shift, copies)).to(device, layer.dtype)

    function: Callable[..., Tensor] = _packed
    if not is_packed:
        function = partial(_plain, onednn.convolve if by_onednn else conv.convolve, measure, group)
    sources = [*layer.constants, *(ctx.constant(value) for each in affine.calls for value in each.values)]
    form = layer.dtype, *(repr((each.operator, ctx.attributes(each.node))) for each in (call, *affine.calls))
    has_bias = len(layer.constants) > 1 or affine.calls
    return replace(
        call,
        function=partial(_transposed, function, phases) if phases else function,
        traits=Traits(Kind.HEAVY),
        inputs=[
            call.inputs[0],
            Weight(sources, form, filters),
            Weight(sources, ("bias", form), bias) if has_bias else None,
        ],
        outputs=[call, *affine.calls][-1].outputs,
        fused=True,
        takes_gelu=is_packed and not phases,
    )


def _measuring(shape: Sequence[int], group: int, window: Mapping[str, Any]) -> Measure:
    """What checks an input for weights of that shape, and gives its geometry and about the bytes of its result."""
    usual = conv.geometry([_ANY_SIZE] * len(shape[2:]), shape[2:], window)
    follows_sizes = str(window.get("auto_pad")).startswith("SAME") and max(usual.strides) > 1

    def measure(x: Tensor) -> tuple[conv.Geometry, int]:
        conv.check_input(x, shape, group)
        geometry = conv.geometry(x.shape[2:], shape[2:], window) if follows_sizes else usual
        return geometry, x.shape[0] * shape[0] * geometry.places(x.shape[2:]) * x.itemsize if can_look_at(x) else 0

    return measure


def _packed(x: Tensor, filters: onednn.Filters, bias: Tensor | None, activation: str = "none") -> Tensor:
    return filters.convolve(x, bias, activation)


def _plain(
    core: Callable[..., Tensor], measure: Measure, group: int, x: Tensor, weights: Tensor, bias: Tensor | None
) -> Tensor:
    geometry, size = measure(x)
    if size:
        splice.reserve(size)
    return geometry.apply(core, x, weights, bias, group)


def _transposed(convolve: Callable[..., Tensor], phases: Phases, *inputs: Any) -> Tensor:
    return phases.interleaved(convolve(*inputs))
