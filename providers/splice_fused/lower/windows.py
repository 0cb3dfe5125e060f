"""Convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

import splice
from splice import Unsupported, WindowAxis, transposed_window_axes, window_axes
from splice_fused import primitives as p
from splice_fused.expr import INTEGER_RESULT, RESULT, Expr
from splice_fused.lower.builder import Builder, constant, contents, require
from splice_fused.lower.rules import BYTES, FLOAT, MICROSOFT, Check, rule
from splice_fused.primitives import Tensor
from splice_fused.sizes import Shape, Size, ceil_div, product

_NO_AXIS = WindowAxis(kernel=1, stride=1, dilation=1, before=0, after=0, output=1)
_MAX_PHASES = 1024
_THIN = 16  # Channels times taps in depth. Up to this, a volume's planes are stacked as the channels of one image.


def up_to_three_axes(position: int | None) -> Check:
    """A check that the window has one, two or three axes. `position` is that of the weights, if there are any."""

    def check(node: ir.Node, ctx: splice.Context) -> str | None:
        value = None if position is None else node.inputs[position]
        weights = ctx.constant(value) if value else None
        if weights is not None and not weights.size:
            return "its weights are empty"
        rank = len(ctx.attributes(node)["kernel_shape"]) if weights is None else weights.ndim - 2
        return None if rank in (1, 2, 3) else f"no kernel for {node.op_type} over {rank} spatial axes"

    return check


def _axes(x: Tensor, kernel: Sequence[int], attributes: dict[str, Any]) -> Sequence[WindowAxis]:
    require(len(x.shape) == len(kernel) + 2, f"an input of shape {list(x.shape)} does not suit a {list(kernel)} window")
    axes = window_axes(x.shape[2:], kernel, attributes)
    if max(max(axis.kernel, axis.stride, axis.dilation) for axis in axes) > 1 << 24:
        raise Unsupported("the window is too large for the kernel's address arithmetic")
    return axes


def _as_planes(b: Builder, volume: Tensor) -> Tensor:
    """NCDHW as a batch of images. For a batch of one that takes no copy, which is worth a program of its own."""
    n, channels, depth, *sides = volume.shape
    count = depth if n == 1 else n * depth
    volume = b.reshape(volume, (1, *volume.shape[1:])) if n == 1 else volume
    return b.reshape(b.transpose(volume, (0, 2, 1, 3, 4)), (count, channels, *sides))


def _as_volume(b: Builder, planes: Tensor, n: Size, depth: Size) -> Tensor:
    return b.transpose(b.reshape(planes, (1 if n == 1 else n, depth, *planes.shape[1:])), (0, 2, 1, 3, 4))


def per_channel(b: Builder, values: Tensor, shape: Shape) -> Expr:
    """A vector with one value per channel, as an operand that broadcasts to `shape`."""
    require(len(shape) > 1 and values.shape == shape[1:2], f"{list(values.shape)} is not one value per channel")
    return b.reshape(values, values.shape + (1,) * (len(shape) - 2)).load()


def _taking_over_padding(b: Builder, x: Tensor, window: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
    """The input before any zero padding, and the window with that padding added to its own.

    Models that come from TensorFlow pad with a node of its own, which would copy the image.
    """
    rank, mode = len(x.shape) - 2, window.get("auto_pad") or "NOTSET"
    given = window.get("pads") if mode == "NOTSET" else None
    pads = list(given or [0] * 2 * rank)
    while x in b.zero_padded and mode in ("NOTSET", "VALID") and len(pads) == 2 * rank and min(pads, default=-1) >= 0:
        source, axis, before, after = b.zero_padded[x]
        if axis < 2 or source.shape[axis] == 0:
            break
        pads[axis - 2] += before
        pads[axis - 2 + rank] += after
        x, window = source, {**window, "auto_pad": "NOTSET", "pads": pads}
    return x, window


def convolve(b: Builder, x: Tensor, w: Tensor, window: dict[str, Any], padding: Tensor | None = None) -> Tensor:
    """x convolved with the constant w. Integers are padded with the number `padding`, and give int32."""
    assert w.constant is not None
    filters, depth, *kernel = w.constant.shape
    group = window.get("group", 1)
    require((window.get("kernel_shape") or kernel) == kernel, "kernel_shape contradicts the weights")
    if padding is None:
        x, window = _taking_over_padding(b, x, window)
    axes = _axes(x, kernel, window)
    require(
        group > 0 and filters % group == 0 and x.shape[1] == depth * group,
        f"its input has {x.shape[1]} channels, and weights {list(w.shape)} in {group} group(s) take {depth * group}",
    )
    if len(axes) == 3:
        return _convolve_volume(b, x, w, axes, group, padding)
    if len(axes) == 2:
        return _convolve_image(b, x, w, axes, group, padding)
    y = _convolve_image(b, b.reshape(x, (*x.shape[:2], 1, x.shape[2])), w, [_NO_AXIS, *axes], group, padding)
    return b.reshape(y, (*y.shape[:2], y.shape[3]))


def _convolve_image(
    b: Builder, x: Tensor, w: Tensor, axes: Sequence[WindowAxis], group: int, padding: Tensor | None
) -> Tensor:
    shape = (x.shape[0], w.shape[0], axes[0].output, axes[1].output)
    if padding is None:
        return b.add(p.Conv([x, w], Tensor(shape, "float32"), axes, group))
    return b.add(p.Conv([x, w, padding], Tensor(shape, "int32"), axes, group, epilogue=INTEGER_RESULT))


def _convolve_volume(
    b: Builder, x: Tensor, w: Tensor, axes: Sequence[WindowAxis], group: int, padding: Tensor | None
) -> Tensor:
    """The sum of one convolution of images for each tap in depth, so that Winograd serves volumes too."""
    assert w.constant is not None
    deep, *sides = axes
    n, channels, depth, height, width = x.shape
    rows = b.reshape(b.transpose(x, (0, 2, 3, 4, 1)), (n, depth, height * width * channels))  # Channels last, once.
    rows = b.padded(rows, 1, deep.before, deep.after, padding)
    padded = b.transpose(b.reshape(rows, (n, rows.shape[1], height, width, channels)), (0, 4, 1, 2, 3))
    taps = [_as_planes(b, b.slice(padded, 2, i * deep.dilation, deep.output, deep.stride)) for i in range(deep.kernel)]
    if group == 1 and w.constant.shape[1] * deep.kernel <= _THIN:
        stacked = b.once("stacked", lambda: np.concatenate(np.moveaxis(contents(w), 2, 0), 1))
        taps, parts = [b.concat(taps, 1)], [stacked]
    else:
        parts = list(np.moveaxis(w.constant, 2, 0))
    total = None
    for planes, part in zip(taps, parts, strict=True):
        y = _convolve_image(b, planes, Tensor(part.shape, w.dtype, part), sides, group, padding)
        total = y if total is None else b.map(y.load() + total.load())
    assert total
    return _as_volume(b, total, x.shape[0], deep.output)


@rule("Conv", constants=[1], check=up_to_three_axes(1))
def conv(b: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None, **window: Any) -> Tensor:
    y = convolve(b, x, w, window)
    return b.map(y.load() + per_channel(b, bias, y.shape)) if bias else y


def _by_phase(w: NDArray[Any], groups: int, axes: Sequence[WindowAxis]) -> Tensor:
    """A transposed convolution's weights as those of a plain one, whose filters are [group, phases, filter]."""
    depth, filters, rank = len(w) // groups, w.shape[1], len(axes)
    taps = [ceil_div((a.kernel - 1) * a.dilation + 1, a.stride) for a in axes]
    lead = (groups, depth, filters)
    # Write out the dilation, and fill each axis up with zeros to a whole number of strides.
    spread = np.zeros((*lead, *(count * a.stride for count, a in zip(taps, axes, strict=True))), np.float32)
    places = [slice(None)] * len(lead) + [slice(0, a.kernel * a.dilation, a.dilation) for a in axes]
    spread[tuple(places)] = w.reshape(*lead, *w.shape[2:])
    # Split each axis into a tap and a phase.
    split = spread.reshape(*lead, *(n for count, a in zip(taps, axes, strict=True) for n in (count, a.stride)))
    tap_axes, phase_axes = range(3, 3 + 2 * rank, 2), range(4, 4 + 2 * rank, 2)
    turned = np.flip(split, tuple(tap_axes)).transpose(0, *phase_axes, 2, 1, *tap_axes)
    return constant(turned.reshape(-1, depth, *taps))


@rule("ConvTranspose", constants=[1], check=up_to_three_axes(1))
def conv_transpose(
    b: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int, **window: Any
) -> Tensor:
    """One plain convolution, with filters for each offset within the stride, whose outputs are then interleaved."""
    assert w.constant is not None
    channels, each, *kernel = w.constant.shape
    require(len(x.shape) == len(w.shape) and x.shape[1] == channels, "its input does not match the weights")
    require(group > 0 and channels % group == 0, "its groups do not divide the channels")
    sizes: Any = x.shape[2:]
    axes, outputs = transposed_window_axes(sizes, kernel, window)
    if product(x.shape) == 0 or math.prod(a.stride * a.dilation for a in axes) > _MAX_PHASES:
        raise Unsupported("no kernel for an empty input, or for so long a stride")
    weights = b.once("phases", lambda: _by_phase(contents(w), group, axes))
    rank, strides = len(axes), [a.stride for a in axes]
    y = convolve(b, x, weights, {"group": group, "pads": [size - 1 for size in weights.shape[2:]] * 2})
    # The zeros that fill up the weights would spread a NaN.
    if any(a.dilation > 1 or a.kernel % a.stride for a in axes):
        y = b.map(y.load().apply("finite"))
    spans = y.shape[2:]
    y = b.reshape(y, (x.shape[0], group, *strides, each, *spans))
    y = b.transpose(y, (0, 1, 2 + rank, *(axis for i in range(rank) for axis in (3 + rank + i, 2 + i))))
    y = b.reshape(y, (x.shape[0], group * each, *(span * stride for span, stride in zip(spans, strides, strict=True))))
    for axis, (a, output) in enumerate(zip(axes, outputs, strict=True), 2):
        if y.shape[axis] < a.before + output:
            y = b.padded(y, axis, 0, a.before + output - y.shape[axis])
    y = b.map(y.load() + per_channel(b, bias, y.shape)) if bias else y
    for axis, (a, output) in enumerate(zip(axes, outputs, strict=True), 2):
        y = b.slice(y, axis, a.before, output)
    return y


@rule("ConvTransposeWithDynamicPads", domain=MICROSOFT, constants=[1], sizes=[2], check=up_to_three_axes(1))
def conv_transpose_with_dynamic_pads(
    b: Builder,
    x: Tensor,
    w: Tensor,
    pads: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    group: int,
    **window: Any,
) -> Tensor:
    window["pads"] = b.ints(pads) if pads else None
    return conv_transpose(b, x, w, bias, group=group, **{name: setting for name, setting in window.items() if setting})


def _pool(b: Builder, x: Tensor, kind: Any, window: dict[str, Any]) -> Tensor:
    """The pooling of x. That of a volume is one of its planes, and then one in depth."""

    def pooled(image: Tensor, axes: Sequence[WindowAxis]) -> Tensor:
        output = Tensor((*image.shape[:2], axes[0].output, axes[1].output), x.dtype)
        epilogue = RESULT.apply("quantize", 0, dtype=x.dtype) if x.dtype in BYTES else RESULT
        return b.add(p.Pool([image], output, axes, kind, epilogue=epilogue))

    axes = _axes(x, window["kernel_shape"], window)
    if len(axes) == 1:
        y = pooled(b.reshape(x, (*x.shape[:2], 1, x.shape[2])), [_NO_AXIS, *axes])
    elif len(axes) == 2:
        y = pooled(x, axes)
    else:
        flat = _as_volume(b, pooled(_as_planes(b, x), axes[1:]), x.shape[0], x.shape[2])
        area = product(flat.shape[3:])
        y = pooled(b.reshape(flat, (*flat.shape[:3], area)), [axes[0], replace(_NO_AXIS, output=area)])  # type: ignore[arg-type]
    return b.reshape(y, (*x.shape[:2], *(axis.output for axis in axes)))


@rule("MaxPool", FLOAT + BYTES, check=up_to_three_axes(None))
def max_pool(b: Builder, x: Tensor, **window: Any) -> Tensor:
    return _pool(b, x, "max", window)


@rule("AveragePool", check=up_to_three_axes(None))
def average_pool(b: Builder, x: Tensor, *, count_include_pad: int = 0, **window: Any) -> Tensor:
    return _pool(b, x, "padded_mean" if count_include_pad else "mean", window)
