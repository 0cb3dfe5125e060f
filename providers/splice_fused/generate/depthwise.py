"""Depthwise convolution and max pooling of a channels-last image, a strip of outputs at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from splice_fused.generate.code import Code, KernelRoutine, share
from splice_fused.generate.combine import combiner
from splice_fused.generate.epilogue import Epilogue
from splice_fused.generate.typed import Pointer, Val, literal

STRIP = 8  # Pixels: as many sums as hide the latency of a multiplication.
MAX_TAPS = 15  # Across. The code is unrolled over them.


class DepthwiseArguments(NamedTuple):
    """The kernel's arguments, before those of its epilogue. Strides count the image's elements."""

    image: Pointer
    image_stride: Val
    y_stride: Val
    x_stride: Val
    height: Val
    width: Val
    channels: Val
    weights: Pointer  # As [vector of channels][tap down][tap across][lane].
    padding: Pointer  # One pixel of padding.
    taps_down: Val
    step_y: Val
    dilation_y: Val
    top: Val
    left: Val
    out_height: Val
    out_width: Val
    strips: Val
    blocks: Val


@dataclass(frozen=True)
class Depthwise(KernelRoutine):
    """The depthwise kernel. A task is a block of strips, each STRIP neighbouring pixels of a row of the output."""

    kind: str
    """`weighted` for a convolution, or `max`."""
    dtype: str
    """The image's type. Bytes are computed as floats, and the sums of their convolution are the bits of an int32."""
    taps: int
    step: int
    dilation: int
    """These three describe the window across."""
    ragged: bool
    """Whether the channels end in a partial vector."""
    bytewise: bool
    """Whether it takes maxima of bytes as they are, four vectors of channels at once."""
    epilogue: Epilogue

    def emit(self, k: Code) -> None:
        a, sink, how = k.arguments(DepthwiseArguments), self.epilogue.bind(k), combiner(self.kind)
        image, floats = a.image.view(self.dtype), self.dtype == "float32"
        combine = how.combine if floats else Val.at_least  # Bytes hold no NaN.
        uses: dict[int, list[tuple[int, int]]] = {}  # For each column that a strip reads, the pixels and taps that do.
        for pixel in range(STRIP):
            for tap in range(self.taps):
                uses.setdefault(pixel * self.step + tap * self.dilation, []).append((pixel, tap))
        held, lanes = (self.dtype, 4 * k.lanes) if self.bytewise else ("float32", k.lanes)
        neutral = np.iinfo(held).min if self.bytewise else how.neutral
        reads, results = sorted(uses), k.stack(STRIP * lanes, held)
        table = k.scratch.view("int64")  # For each tap down, the address of each pixel that the strip reads.
        extents = [a.out_height, a.out_width.ceil_div(STRIP)]
        with k.positions(*share(a.strips, a.blocks, k.task), extents) as (_, (n, y, strip)):
            left = strip * (STRIP * self.step) - a.left
            with k.loop(0, a.taps_down) as down:
                line = y * a.step_y - a.top + down * a.dilation_y
                width = ((line >= 0) & (line < a.height)).select(a.width, 0)
                start = (image + n * a.image_stride + line * a.y_stride).address()
                for first in range(0, len(reads), 8):
                    xs = k.numbers([*reads[first : first + 8], *[0] * 8][:8]) + left
                    pixels = xs * (a.x_stride * image.itemsize) + start
                    places = ((xs >= 0) & (xs < width)).select(pixels, a.padding.address())
                    (table + down * table_row(self.taps) + first).store(places)
            count = (a.out_width - strip * STRIP).at_most(STRIP)
            first_pixel = (n * a.out_height + y) * a.out_width + strip * STRIP
            with k.loop(0, a.channels, lanes) as channel:
                mask = k.first_lanes(a.channels - channel) if self.ragged else None
                totals = [k.var(literal(k.builder, neutral, held, lanes)) for _ in range(STRIP)]
                with k.loop(0, a.taps_down) as down:
                    row = a.weights + (channel * a.taps_down + down * k.lanes) * self.taps
                    weights = []
                    if self.kind == "weighted":
                        weights = [(row + tap * k.lanes).load(k.lanes) for tap in range(self.taps)]
                    for i, read in enumerate(reads):
                        place = table[down * table_row(self.taps) + i].pointer(self.dtype) + channel
                        value = place.load(lanes, mask).cast(held)
                        for pixel, tap in uses[read]:
                            old = totals[pixel].get
                            totals[pixel].set(value.fma(weights[tap], old) if weights else combine(old, value))
                for pixel, total in enumerate(totals):
                    result = total.get.whole().bits("float32") if weights and not floats else total.get
                    (results + pixel * lanes).store(result)
                with k.loop(0, count) as at:
                    for offset in range(0, lanes, k.lanes):
                        result = (results + at * lanes + offset).load(k.lanes).cast("float32")
                        sink.at(first_pixel + at).store(channel + offset, mask, result)


def table_row(taps: int) -> int:
    """The room for addresses that each tap down has in the kernel's table."""
    return STRIP * taps
