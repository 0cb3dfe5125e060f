"""Convolution: depthwise, Winograd, or direct as a product."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice import WindowAxis, reading
from splice_fused import primitives as p
from splice_fused.expr import Line
from splice_fused.generate import depthwise
from splice_fused.layout.maps import emit_copy, emit_formula
from splice_fused.layout.panels import constant_panels
from splice_fused.layout.products import CHUNK, emit_gemm
from splice_fused.layout.schedule import Argument
from splice_fused.layout.stage import Stage
from splice_fused.layout.views import View, dense
from splice_fused.layout.windows import CHANNELS_LAST, as_pixels, channels_last, emit_strips, emit_window
from splice_fused.layout.winograd import emit_winograd, winograd_size
from splice_fused.sizes import ceil_div, product, same

_NARROW = 8  # Channels. With fewer, a tap is too short a loop, and a whole row of the window is taken as one.


def emit_conv(stage: Stage, op: p.Conv) -> None:
    source = op.inputs[1].constant
    assert source is not None
    weights = source.reshape(*source.shape[:2], *(axis.kernel for axis in op.axes))
    if op.is_depthwise and not op.exact:
        if op.axes[1].kernel <= depthwise.MAX_TAPS:
            _emit_depthwise(stage, op, weights)
        else:
            _emit_long_depthwise(stage, op, weights)
    elif size := winograd_size(stage, op, weights):
        emit_winograd(stage, op, weights, size)
    else:
        _emit_direct(stage, op, weights)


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
    filters, run = weights.shape[:2]
    groups = op.groups
    down, across = op.axes
    rows = op.output.shape[0] * down.output * across.output
    factor = weights.reshape(1, groups, filters // groups, *weights.shape[1:]).transpose(0, 1, 4, 5, 3, 2)
    panels = constant_panels(stage, "direct", [factor])

    if groups == 1 and run < _NARROW and across.dilation == 1 and across.kernel > 1:
        image = _padded(stage, stage.view(op.inputs[0]).transpose(CHANNELS_LAST), op.axes)
        run *= across.kernel
        down, across = replace(down, before=0), replace(across, before=0, kernel=1)
        matrix = None
    else:
        image = channels_last(stage, op.inputs[0])
        pointwise = all(a.kernel == a.stride == 1 and same(a.before + a.after, 0) for a in op.axes)
        matrix = image.reshape((rows, image.shape[3])) if pointwise else None

    def by_group(view: View) -> View | None:
        pixels = as_pixels(view)
        grouped = pixels and pixels.reshape((1, rows, groups, filters // groups))
        return grouped and grouped.transpose((0, 2, 1, 3))

    left = replace(image, shape=(1, groups, rows, run), strides=(0, run, matrix.strides[0] if matrix else 0, 1))
    window: dict[str, Argument] = {
        "zeros": dense(stage.machine.weights.filled(CHUNK), (CHUNK,), "float32"),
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
    emit_gemm(stage, left, panels, epilogue, down.kernel * across.kernel, None if matrix else window, op.exact)


def _padded(stage: Stage, image: View, axes: Sequence[WindowAxis]) -> View:
    """A dense copy of [n, y, x, channel] with its padding written out."""
    n, height, width, channels = image.shape
    down, across = axes
    whole = stage.fresh((n, down.before + height + down.after, across.before + width + across.after, channels))
    lines = whole.slice(1, down.before, height)
    borders = (
        whole.slice(1, 0, down.before),
        whole.slice(1, down.before + height, down.after),
        lines.slice(2, 0, across.before),
        lines.slice(2, across.before + width, across.after),
    )
    for border in borders:
        if product(border.shape) != 0:
            emit_formula(stage, (Line("number", "float32", (), 0.0),), [border])
    if product(image.shape) != 0:
        emit_copy(stage, image, lines.slice(2, across.before, width))
    return whole
