"""Convolution: depthwise, Winograd, or direct as a product."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice import reading
from splice_fused import primitives as p
from splice_fused.callouts.blocking import CHUNK
from splice_fused.generate import depthwise
from splice_fused.layout.maps import emit_copy
from splice_fused.layout.panels import constant_panels
from splice_fused.layout.products import emit_gemm
from splice_fused.layout.schedule import Argument, Machine
from splice_fused.layout.stage import Stage
from splice_fused.layout.views import View, dense
from splice_fused.layout.windows import CHANNELS_LAST, as_pixels, channels_last, emit_strips, emit_window, padding
from splice_fused.layout.winograd import best_transform, emit_winograd
from splice_fused.layout.words import as_words, clear_rest, numbers_per_unit, pair_panels, word_panels
from splice_fused.sizes import ceil_div, fixed, product, round_up, same

_NARROW = 32  # Bytes of a pixel. With fewer, a tap is too short a loop, and a whole row of the window is taken as one.


def emit_conv(stage: Stage, op: p.Conv) -> None:
    weights = _weights(op)
    if op.is_depthwise and op.inputs[0].dtype != "int16":
        if op.axes[1].kernel <= depthwise.MAX_TAPS:
            _emit_depthwise(stage, op, weights)
        else:
            _emit_long_depthwise(stage, op, weights)
    elif transform := best_transform(stage.machine, op, weights):
        emit_winograd(stage, op, weights, transform)
    else:
        _emit_direct(stage, op, weights)


def takes_pairs(machine: Machine, op: p.Primitive) -> bool:
    """Whether it is a direct convolution of floats, with channels enough to fill words."""
    if not isinstance(op, p.Conv) or op.inputs[0].dtype != "float32" or op.inputs[1].shape[1] < 2:
        return False
    return best_transform(machine, op, _weights(op)) is None


def _weights(op: p.Conv) -> NDArray[Any]:
    source = op.inputs[1].constant
    assert source is not None
    return source.reshape(*source.shape[:2], *(axis.kernel for axis in op.axes))


def _emit_depthwise(stage: Stage, op: p.Conv, weights: NDArray[Any]) -> None:
    down, across = op.axes
    channels, lanes = len(weights), stage.target.lanes
    shape = (ceil_div(channels, lanes), down.kernel, across.kernel, lanes)

    def fill(target: NDArray[Any]) -> None:
        with reading(weights):
            padded = np.pad(weights[:, 0], [(0, -channels % lanes), (0, 0), (0, 0)])
        target[...] = padded.reshape(-1, lanes, *shape[1:3]).transpose(0, 2, 3, 1)
        stage.machine.weights.flush(target)

    buffer = stage.machine.weights.packed([weights], "depthwise", shape, fill)
    emit_strips(stage, op, "weighted", dense(buffer, shape, "float32"))


def _emit_long_depthwise(stage: Stage, op: p.Conv, weights: NDArray[Any]) -> None:
    """A depthwise convolution whose window is too wide to unroll, on the pooling kernel."""
    taps = weights.transpose(1, 2, 3, 0)
    buffer = stage.machine.weights.plain(taps, "float32", flushed=True)
    image = channels_last(stage, op.inputs[0])
    epilogue = stage.epilogue(op, CHANNELS_LAST, as_pixels)
    emit_window(stage, "weighted", image, op.axes, epilogue, dense(buffer, taps.shape, "float32"))


def _emit_direct(stage: Stage, op: p.Conv, weights: NDArray[Any]) -> None:
    """A convolution as a product for each group, whose rows are the output's pixels."""
    filters, groups, dtype = len(weights), op.groups, op.inputs[0].dtype
    down, across = op.axes
    rows = op.output.shape[0] * down.output * across.output
    factor = weights.reshape(1, groups, filters // groups, *weights.shape[1:]).transpose(0, 1, 4, 5, 3, 2)
    if dtype == "uint16":
        panels = pair_panels(stage, [factor])
    elif op.exact:
        panels = word_panels(stage, factor, dtype)
    else:
        panels = constant_panels(stage, "direct", [factor], roundable=True)
    depth = weights.shape[1]
    by_rows = groups == 1 and depth * np.dtype(dtype).itemsize < _NARROW and across.dilation == 1 and across.kernel > 1
    image = _padded(stage, op) if by_rows else channels_last(stage, op.inputs[0])
    if image.itemsize < 4:
        image = _by_words(stage, image, groups)
    run = fixed(image.shape[3]) // groups
    if by_rows:
        run *= across.kernel
        down, across = replace(down, before=0), replace(across, before=0, kernel=1)
    pointwise = all(a.kernel == a.stride == 1 and same(a.before + a.after, 0) for a in op.axes)
    matrix = image.reshape((rows, image.shape[3])) if pointwise and not by_rows else None

    def by_group(view: View) -> View | None:
        pixels = as_pixels(view)
        grouped = pixels and pixels.reshape((1, rows, groups, filters // groups))
        return grouped and grouped.transpose((0, 2, 1, 3))

    left = replace(image, shape=(1, groups, rows, run), strides=(0, run, matrix.strides[0] if matrix else 0, 1))
    window: dict[str, Argument] = {
        "padding": 0 if matrix else padding(stage, op, 4 * CHUNK),
        "image_stride": image.strides[0],
        "y_stride": image.strides[1],
        "x_stride": image.strides[2],
        "height": image.shape[1],
        "width": image.shape[2],
        "out_height": down.output,
        "out_width": across.output,
        "taps_across": across.kernel,
        "step_y": down.stride,
        "step_x": across.stride,
        "dilation_y": down.dilation,
        "dilation_x": across.dilation,
        "top": down.before,
        "left": across.before,
    }
    epilogue = stage.epilogue(op, CHANNELS_LAST, by_group)
    emit_gemm(stage, left, panels, epilogue, down.kernel * across.kernel, None if matrix else window)


def _by_words(stage: Stage, image: View, groups: int) -> View:
    """An image of narrow numbers as [n, y, x, word], in which each group has words of its own."""
    channels = fixed(image.shape[3])
    strides = (*image.strides[:3], channels // groups, 1)
    words = as_words(stage, replace(image, shape=(*image.shape[:3], groups, channels // groups), strides=strides))
    return replace(words, shape=(*words.shape[:3], groups * words.shape[4]), strides=(*words.strides[:3], 1))


def _padded(stage: Stage, op: p.Conv) -> View:
    """A dense copy of the image as [n, y, x, channel], with its padding written out and narrow numbers in words."""
    image = stage.view(op.inputs[0]).transpose(CHANNELS_LAST)
    n, height, width, channels = image.shape
    down, across = op.axes
    room = round_up(channels, numbers_per_unit(stage.target, image.dtype)) if image.itemsize < 4 else channels
    sides = down.before + height + down.after, across.before + width + across.after
    whole = stage.fresh((n, *sides, room), image.dtype)
    lines = whole.slice(1, down.before, height)
    borders = (
        whole.slice(1, 0, down.before),
        whole.slice(1, down.before + height, down.after),
        lines.slice(2, 0, across.before),
        lines.slice(2, across.before + width, across.after),
    )
    for border in borders:
        if product(border.shape) != 0:
            emit_copy(stage, padding(stage, op, image.itemsize).expand(border.shape), border)
    if product(image.shape) != 0:
        emit_copy(stage, image, lines.slice(2, across.before, width).slice(3, 0, channels))
        clear_rest(stage, lines.slice(2, across.before, width), channels)
    return whole
