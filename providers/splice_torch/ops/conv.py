"""Convolution and pooling. torch pads both ends alike, so any other padding is added first."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from splice import WindowAxis, transposed_window_axes, window_axes
from splice.errors import Unsupported
from splice_torch.ops.activation import activate
from splice_torch.ops.shape import Sizes, padded
from splice_torch.ops.windows import places_of_maxima
from splice_torch.symbols import can_look_at
from splice_torch.table import MICROSOFT, Kind, op

_MIN_BY_SLICES = 1 << 16  # Elements. Below this, the several calls cost more than they save.


def _by_rank(name: str, x: Tensor) -> Callable[..., Tensor]:
    if not 3 <= x.ndim <= 5:
        raise Unsupported("torch has windows of 1 to 3 axes only")
    return getattr(functional, f"{name}{x.ndim - 2}d")


def as_image(x: Tensor) -> Tensor:
    """A signal as an image of one row, since only so can it be channels-last."""
    return x.mT.unsqueeze(1).permute(0, 3, 1, 2) if x.ndim == 3 else x


def channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def _channels_last(constants: Sequence[Tensor | None], _: Mapping[str, Any]) -> dict[int, Callable[[], Tensor]]:
    """Arrange constant weights channels-last. torch then keeps images so too, which its fastest kernels take."""
    weights = constants[1]
    return {} if weights is None or weights.ndim not in (3, 4) else {1: partial(channels_last, weights)}


def _check_weights(x: Tensor, w: Tensor, window: Mapping[str, Any]) -> None:
    if x.ndim != w.ndim or list(window.get("kernel_shape") or w.shape[2:]) != list(w.shape[2:]):
        raise ValueError(f"weights of shape {list(w.shape)} do not match the input, or kernel_shape")
    if 0 in (*x.shape[1:], *w.shape):
        raise Unsupported("torch convolves no empty images")
    if not 3 <= x.ndim <= 5:
        raise Unsupported("torch has windows of 1 to 3 axes only")


def check_input(x: Tensor, weights_shape: Sequence[int], group: int) -> None:
    shape = x.shape
    if len(shape) != len(weights_shape) or shape[1] != weights_shape[1] * group:
        raise ValueError(f"weights of shape {list(weights_shape)} do not match an input of shape {list(shape)}")
    if 0 in shape[2:]:
        raise Unsupported("torch convolves no empty images")


def convolve(
    x: Tensor, w: Tensor, bias: Tensor | None, strides: Sizes, pads: Sizes, dilations: Sizes, group: int
) -> Tensor:
    return (functional.conv2d if x.ndim == 4 else functional.conv3d)(x, w, bias, strides, pads, dilations, group)


class Geometry(NamedTuple):
    """A convolution's window in torch's terms. That of a signal has a first axis of one row."""

    uneven: Sequence[tuple[int, int]] | None
    """The padding that is left when `pads` is taken from both ends."""
    pads: Sizes
    strides: Sizes
    dilations: Sizes

    def image(self, x: Tensor) -> Tensor:
        """The input as torch's convolution takes it."""
        return padded(as_image(x), self.uneven) if self.uneven else as_image(x)

    def apply(self, core: Callable[..., Tensor], x: Tensor, w: Tensor, bias: Tensor | None, group: int) -> Tensor:
        """`core` is like `convolve`, and `w` is an image."""
        y = core(self.image(x), w, bias, self.strides, self.pads, self.dilations, group)
        return y.select(2, 0) if x.ndim == 3 else y

    def places(self, sizes: Sizes) -> int:
        """About how many the result has."""
        count = 1
        for axis in range(-len(sizes), 0):
            padding = 2 * self.pads[axis] + (sum(self.uneven[axis]) if self.uneven else 0)
            count *= (sizes[axis] + padding) // self.strides[axis]
        return count


def geometry(sizes: Sizes, kernel: Sizes, window: Mapping[str, Any]) -> Geometry:
    axes = window_axes(sizes, kernel, window)
    if len(axes) == 1:
        axes = [WindowAxis(kernel=1, stride=1, dilation=1, before=0, after=0, output=1), *axes]
    pads = [int(min(a.before, a.after)) for a in axes]
    uneven = [(a.before - shared, a.after - shared) for a, shared in zip(axes, pads, strict=True)]
    return Geometry(
        uneven if any(map(any, uneven)) else None, pads, [a.stride for a in axes], [a.dilation for a in axes]
    )


@op("Conv", Kind.HEAVY, floats=True, arrange=_channels_last)
def conv(x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, **window: Any) -> Tensor:
    _check_weights(x, w, window)
    return geometry(x.shape[2:], w.shape[2:], window).apply(convolve, x, as_image(w), bias, group)


@op("FusedConv", Kind.HEAVY, domain=MICROSOFT, floats=True, arrange=_channels_last)
def fused_conv(*inputs: Any, activation: str = "", activation_params: Sequence[float] = (), **window: Any) -> Tensor:
    y = conv(*inputs[:3], **window)
    return activate(y + inputs[3] if len(inputs) > 3 else y, activation, activation_params)


@op("ConvTranspose", Kind.HEAVY, floats=True)
def conv_transpose(x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int, **window: Any) -> Tensor:
    _check_weights(x, w, window)
    axes, outputs = transposed_window_axes(x.shape[2:], w.shape[2:], window)
    strides, dilations = [a.stride for a in axes], [a.dilation for a in axes]
    full = [(a.output - 1) * a.stride + (a.kernel - 1) * a.dilation + 1 for a in axes]
    ends = [size - a.before - out for size, a, out in zip(full, axes, outputs, strict=True)]
    if all(a.before == end for a, end in zip(axes, ends, strict=True)) and all(outputs):
        return _by_rank("conv_transpose", x)(x, w, bias, strides, ends, 0, group, dilations)
    y = _by_rank("conv_transpose", x)(x, w, None, strides, 0, 0, group, dilations)
    y = padded(y, [(-a.before, -end) for a, end in zip(axes, ends, strict=True)])
    return y if bias is None else y + bias.reshape(-1, *[1] * len(axes))


def _spanned(x: Tensor, axes: Sequence[WindowAxis], fill: float) -> Tensor:
    """x with just what the windows read."""
    if 0 in x.shape[1:]:
        raise Unsupported("torch pools no empty images")
    spans = [(a.output - 1) * a.stride + (a.kernel - 1) * a.dilation + 1 for a in axes]
    sides = zip(axes, spans, x.shape[2:], strict=True)
    return padded(x, [(a.before, max(span - size - a.before, 0)) for a, span, size in sides], fill)


@op("MaxPool", Kind.HEAVY)
def max_pool_with_indices(
    x: Tensor, *, kernel_shape: list[int], num_outputs: int, storage_order: int = 0, **window: Any
) -> Tensor | tuple[Tensor, Tensor]:
    y = max_pool(x, kernel_shape=kernel_shape, **window)
    if num_outputs == 1:
        return y
    return y, places_of_maxima(x, y, window_axes(x.shape[2:], kernel_shape, window), storage_order)


def max_pool(x: Tensor, *, kernel_shape: list[int], **window: Any) -> Tensor:
    if not x.is_floating_point():  # Of 8 bits, which float32 holds exactly.
        return max_pool(x.float(), kernel_shape=kernel_shape, **window).clamp(torch.iinfo(x.dtype).min).to(x.dtype)
    axes = window_axes(x.shape[2:], kernel_shape, window)
    if can_look_at(x) and not x.requires_grad and x.numel() >= _MIN_BY_SLICES and x.stride(1) == 1:
        return _maxima_by_slices(_spanned(x, axes, -math.inf), axes)
    strides, dilations = [a.stride for a in axes], [a.dilation for a in axes]
    own = all(
        a.before <= a.kernel // 2 and (size + 2 * a.before - a.kernel) // a.stride + 1 == a.output and a.dilation == 1
        for a, size in zip(axes, x.shape[2:], strict=True)
    )
    if own and x.numel():
        return _by_rank("max_pool", x)(x, kernel_shape, strides, [a.before for a in axes])
    y = _by_rank("max_pool", x)(_spanned(x, axes, -math.inf), kernel_shape, strides, 0, dilations)
    return _cut(y, axes)


def _maxima_by_slices(x: Tensor, axes: Sequence[WindowAxis]) -> Tensor:
    """Pool a channels-last image one axis at a time. torch's CPU kernel takes twice as long, to find indices too."""
    for axis, a in enumerate(axes, 2):
        starts = range(0, a.kernel * a.dilation, a.dilation)
        taps = [x[(slice(None),) * axis + (slice(i, i + (a.output - 1) * a.stride + 1, a.stride),)] for i in starts]
        x = torch.maximum(taps[0], taps[-1])
        for tap in taps[1:-1]:
            torch.maximum(x, tap, out=x)
    return x


def _cut(y: Tensor, axes: Sequence[WindowAxis]) -> Tensor:
    return y[(slice(None), slice(None), *(slice(a.output) for a in axes))]


def _window_sums(x: Tensor, axes: Sequence[WindowAxis]) -> Tensor:
    y = _spanned(x, axes, 0)
    if len(axes) == 2 and all(a.dilation == 1 for a in axes):
        kernel, strides = [a.kernel for a in axes], [a.stride for a in axes]
        return _cut(functional.avg_pool2d(y, kernel, strides, divisor_override=1), axes)
    for axis, a in enumerate(axes, 2):
        y = y.unfold(axis, (a.kernel - 1) * a.dilation + 1, a.stride)[..., :: a.dilation].sum(-1)
    return _cut(y, axes)


@op("AveragePool", Kind.HEAVY, widen=True)
def average_pool(x: Tensor, *, kernel_shape: list[int], count_include_pad: int = 0, **window: Any) -> Tensor:
    axes = window_axes(x.shape[2:], kernel_shape, window)
    ones, counting = x.new_ones(1, 1, *x.shape[2:]), axes
    if count_include_pad:
        ones = padded(ones, [(a.before, a.after) for a in axes], 1)
        counting = [replace(a, before=0) for a in axes]
    return _window_sums(x, axes) / _window_sums(ones, counting)


@op("LpPool", Kind.HEAVY, widen=True)
def lp_pool(x: Tensor, *, kernel_shape: list[int], p: float, **window: Any) -> Tensor:
    return _window_sums(x.abs() ** p, window_axes(x.shape[2:], kernel_shape, window)) ** (1 / p)


def _globally(x: Tensor, function: Callable[..., Tensor]) -> Tensor:
    if x.ndim < 3 or 0 in x.shape[2:]:
        raise Unsupported("torch pools no empty images")
    return function(x, tuple(range(2, x.ndim)), keepdim=True)


@op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return _globally(x, torch.mean)


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return _globally(x, torch.amax)


@op("GlobalLpPool", widen=True)
def global_lp_pool(x: Tensor, *, p: float) -> Tensor:
    return _globally(x.abs() ** p, torch.sum) ** (1 / p)
