"""RoiAlign: the samples of each bin are blended for all channels at once."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from splice_fused.generate import functions
from splice_fused.generate.code import Code, KernelRoutine, share
from splice_fused.generate.epilogue import Epilogue
from splice_fused.generate.typed import Pointer, Val
from splice_fused.native.abi import Status

MAX_SAMPLES = 1024
"""Along each side of a bin."""


class RegionArguments(NamedTuple):
    """The kernel's arguments, before those of its epilogue, whose rows are the bins."""

    image: Pointer
    image_stride: Val
    y_stride: Val
    x_stride: Val
    channel_stride: Val
    images: Val
    height: Val
    width: Val
    channels: Val
    boxes: Pointer
    numbers: Pointer
    out_height: Val
    out_width: Val
    samples: Val
    bins: Val
    blocks: Val


class _Side(NamedTuple):
    """One axis of a box."""

    start: Val
    bin_size: Val
    samples: Val
    pixels: Val

    def taps(self, bin_: Val, sample: Val) -> list[tuple[Val, Val]]:
        """The two pixels around a sample, with their weights."""
        within = (sample.cast("float32") + 0.5) / self.samples.cast("float32")
        at, size = self.start + (bin_.cast("float32") + within) * self.bin_size, self.pixels.cast("float32")
        inside, clamped = (at >= -1) & (at <= size), at.at_least(0).at_most(size - 1)
        low = clamped.cast("int64").at_most(self.pixels - 1)
        fraction = clamped - low.cast("float32")
        return [(low, inside.select(1 - fraction, 0)), ((low + 1).at_most(self.pixels - 1), inside.select(fraction, 0))]


@dataclass(frozen=True)
class Regions(KernelRoutine):
    """The kernel of RoiAlign. A task is a block of bins, and scratch holds one bin's channels."""

    kind: str
    min_extent: float
    strided: bool
    """Whether a pixel's channels lie apart."""
    epilogue: Epilogue

    def emit(self, k: Code) -> None:
        a, sink = k.arguments(RegionArguments), self.epilogue.bind(k)
        combine = functions.maximum if self.kind == "max" else Val.__add__
        stride = a.channel_stride if self.strided else None
        with k.positions(*share(a.bins, a.blocks, k.task), [a.out_height, a.out_width]) as (bin_, (box, y, x)):
            number = a.numbers.view("int64")[box]
            k.return_if((number < -a.images) | (number >= a.images), Status.BAD_INDEX)
            image = a.image + (number < 0).select(number + a.images, number) * a.image_stride
            across = self._side(k, a.boxes + box * 4, a.out_width, a.width, a.samples)
            down = self._side(k, a.boxes + box * 4 + 1, a.out_height, a.height, a.samples)
            count = (down.samples * across.samples).cast("float32")
            with k.loop(0, a.channels, k.lanes) as channel:
                (k.scratch + channel).store(k.floats(-math.inf if self.kind == "max" else 0))
            with k.loop(0, down.samples) as i, k.loop(0, across.samples) as j:
                corners = [
                    (image + row * a.y_stride + column * a.x_stride, first * second)
                    for (row, first), (column, second) in product(down.taps(y, i), across.taps(x, j))
                ]

                def blend(channel: Val, mask: Val | None) -> None:
                    total = (k.scratch + channel).load(k.lanes)
                    for pixel, weight in corners:
                        value = (pixel + channel * (1 if stride is None else stride)).load(k.lanes, mask, stride)
                        total = combine(total, value * weight)
                    (k.scratch + channel).store(total)

                k.vectors(0, a.channels, blend)

            def store(channel: Val, mask: Val | None) -> None:
                total = (k.scratch + channel).load(k.lanes)
                result = total if self.kind == "max" else total * (1 / count)
                sink.at(bin_).store(channel, mask, (count > 0).select(result, 0))

            k.vectors(0, a.channels, store)

    def _side(self, k: Code, ends: Pointer, bins: Val, pixels: Val, samples: Val) -> _Side:
        bin_size = (ends[2] - ends[0]).at_least(self.min_extent) / bins.cast("float32")
        samples = (samples > 0).select(samples, (-functions.floor(-bin_size)).cast("int64").at_least(0))
        finite = (ends[0].call("fabs") < math.inf) & (bin_size.call("fabs") < math.inf)
        k.return_if(~finite | (samples > MAX_SAMPLES), Status.DECLINED)
        return _Side(ends[0], bin_size, samples, pixels)
