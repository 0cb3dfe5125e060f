"""What the pooling kernel runs: pooling, depthwise convolution, and reductions across rows."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from splice import WindowAxis
from splice_fused import primitives as p
from splice_fused.generate import depthwise, pool
from splice_fused.generate.combine import TERMS_PER_BLOCK
from splice_fused.generate.epilogue import Epilogue
from splice_fused.layout.arguments import named
from splice_fused.layout.schedule import Argument
from splice_fused.layout.stage import Stage, with_dense_rows
from splice_fused.layout.views import View, dense
from splice_fused.sizes import ceil_div, fixed, hint, product, same, smaller

CHANNELS_LAST = (0, 2, 3, 1)


def channels_last(stage: Stage, image: p.Tensor) -> View:
    """An NCHW tensor as [n, y, x, channel]."""
    return stage.arranged(stage.view(image), lambda view: with_dense_rows(view.transpose(CHANNELS_LAST)), CHANNELS_LAST)


def as_pixels(view: View) -> View | None:
    """An NCHW view as [pixel, channel]."""
    n, channels, height, width = view.shape
    return view.transpose(CHANNELS_LAST).reshape((n * height * width, channels))


def padding(stage: Stage, op: p.Conv | p.Pool, size: int) -> View:
    """`size` bytes of what a convolution's or a max pooling's image is padded with."""
    dtype = op.inputs[0].dtype
    count, value = size // np.dtype(dtype).itemsize, 0.0
    if isinstance(op, p.Pool):
        value = -math.inf if dtype == "float32" else np.iinfo(dtype).min
    elif op.exact:
        if op.inputs[2].constant is None:
            return stage.copy(stage.view(op.inputs[2]).expand((count,)))
        value = op.inputs[2].constant.item()
    return dense(stage.machine.weights.filled(count, value, dtype), (count,), dtype)


def emit_strips(stage: Stage, op: p.Conv | p.Pool, kind: str, weights: Argument = 0) -> None:
    """Add a step of the depthwise kernel, for a convolution or a max pooling with a narrow window."""
    down, across = op.axes
    channels = fixed(op.output.shape[1])
    image = channels_last(stage, op.inputs[0])
    strips = image.shape[0] * down.output * ceil_div(across.output, depthwise.STRIP)
    blocks = smaller(strips, stage.parts(strips * channels * down.kernel * across.kernel * 2))
    arguments = named(
        depthwise.DepthwiseArguments,
        image=image,
        image_stride=image.strides[0],
        y_stride=image.strides[1],
        x_stride=image.strides[2],
        height=image.shape[1],
        width=image.shape[2],
        channels=channels,
        weights=weights,
        padding=padding(stage, op, channels * image.itemsize),
        taps_down=down.kernel,
        step_y=down.stride,
        dilation_y=down.dilation,
        top=down.before,
        left=across.before,
        out_height=down.output,
        out_width=across.output,
        strips=strips,
        blocks=blocks,
    )
    epilogue, operands = stage.epilogue(op, CHANNELS_LAST, as_pixels)
    ragged = channels % stage.target.lanes != 0
    bytewise = kind == "max" and image.itemsize == 1 and channels % (4 * stage.target.lanes) == 0
    window = across.kernel, across.stride, across.dilation
    routine = depthwise.Depthwise(kind, image.dtype, *window, ragged, bytewise, epilogue)
    stage.step(routine, blocks, arguments + operands, 8 * down.kernel * depthwise.table_row(across.kernel))


def emit_pool(stage: Stage, op: p.Pool) -> None:
    if op.kind == "max" and op.axes[1].kernel <= depthwise.MAX_TAPS and isinstance(op.output.shape[1], int):
        emit_strips(stage, op, op.kind)
        return
    image = channels_last(stage, op.inputs[0])
    emit_window(stage, op.kind, image, op.axes, stage.epilogue(op, CHANNELS_LAST, as_pixels))


def reduce_columns(stage: Stage, op: p.Reduce, source: View) -> bool:
    """Reduce without a copy if the axes lie together in memory, outside a run of others. Else return False."""
    order = sorted(source.order(), key=lambda axis: not same(source.shape[axis], 1))
    places = [i for i, axis in enumerate(order) if axis in op.axes and not same(source.shape[axis], 1)]
    if not places or places[-1] - places[0] >= len(places) or places[-1] == len(order) - 1:
        return False
    source = source.transpose(order)
    bounds = (0, places[0]), (places[0], places[-1] + 1), (places[-1] + 1, None)
    outer, terms, inner = (product(source.shape[start:stop]) for start, stop in bounds)
    image = with_dense_rows(source.reshape((outer, 1, terms, inner)))
    if image is None:
        return False
    axes = [WindowAxis(1, 1, 1, 0, 0, 1), WindowAxis(terms, 1, 1, 0, 0, 1)]  # type: ignore[arg-type]
    epilogue = stage.epilogue(op, order, lambda view: view.transpose(order).reshape((outer, inner)))
    emit_window(stage, op.kind, image, axes, epilogue)
    return True


def emit_window(
    stage: Stage,
    kind: str,
    image: View,
    axes: Sequence[WindowAxis],
    epilogue: tuple[Epilogue, list[Argument]],
    weights: Argument = 0,
) -> None:
    """Add a step of the pooling kernel, which takes any window over [n, y, x, channel]."""
    down, across = axes
    pixels, channels = image.shape[0] * down.output * across.output, image.shape[3]
    parts = stage.parts(pixels * channels * down.kernel * across.kernel // 2)
    pixel_blocks = smaller(pixels, parts)
    channel_blocks = ceil_div(parts, pixel_blocks)
    arguments = named(
        pool.PoolArguments,
        image=image,
        image_stride=image.strides[0],
        weights=weights,
        channels=channels,
        pixels=pixels,
        pixel_blocks=pixel_blocks,
        channel_blocks=channel_blocks,
    )
    for axis, size, stride in zip(axes, image.shape[1:3], image.strides[1:3], strict=True):
        arguments += named(
            pool.AxisArguments,
            stride=stride,
            size=size,
            output=axis.output,
            kernel=axis.kernel,
            step=axis.stride,
            before=axis.before,
            after=axis.after,
        )
    long = not same(across.kernel, hint(across.kernel)) or across.kernel > TERMS_PER_BLOCK
    description, operands = epilogue
    routine = pool.Pool(kind, image.dtype, (down.dilation, across.dilation), long, description)
    stage.step(routine, pixel_blocks * channel_blocks, arguments + operands)
