"""Windows over a channels-last image, channel by channel: pooling, depthwise convolution, column reductions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from splice_fused.generate.code import Code, KernelRoutine, Var, share, unravel
from splice_fused.generate.combine import TERMS_PER_BLOCK, combiner
from splice_fused.generate.epilogue import Epilogue
from splice_fused.generate.typed import Pointer, Val

_VECTORS = 4  # Independent chains, enough to cover an addition's latency.


class PoolArguments(NamedTuple):
    """The kernel's first arguments. After them come the window's axes, down and across, and the epilogue's."""

    image: Pointer
    image_stride: Val
    weights: Pointer  # As [tap][channel], for the kind "weighted".
    channels: Val
    pixels: Val
    pixel_blocks: Val
    channel_blocks: Val


class AxisArguments(NamedTuple):
    """One axis of the image, and the window along it."""

    stride: Val  # In memory.
    size: Val
    output: Val
    kernel: Val
    step: Val
    before: Val
    after: Val


class _Span(NamedTuple):
    """One axis of one window."""

    origin: Val
    first: Val
    end: Val
    padded: Val  # The number of taps within the image and its padding.


def _span(axis: AxisArguments, dilation: int, position: Val) -> _Span:
    origin = position * axis.step - axis.before

    def taps_before(limit: Val) -> Val:
        return (limit - origin).at_least(0).ceil_div(dilation).at_most(axis.kernel)

    return _Span(origin, taps_before(origin.like(0)), taps_before(axis.size), taps_before(axis.size + axis.after))


@dataclass(frozen=True)
class Pool(KernelRoutine):
    """The kernel for any window. A task is a block of output pixels by a block of channels."""

    kind: str
    """One of max, min, sum, mean, padded_mean and weighted."""
    dtype: str
    """The image's type. Any is computed in float32."""
    dilations: tuple[int, int]
    long: bool
    """Whether a row of the window may hold enough terms to need summing in blocks."""
    epilogue: Epilogue

    def emit(self, k: Code) -> None:
        a, down, across = k.arguments(PoolArguments), k.arguments(AxisArguments), k.arguments(AxisArguments)
        sink, how, width = self.epilogue.bind(k), combiner(self.kind), _VECTORS * k.lanes
        pixel_block, channel_block = unravel(k.task, [a.channel_blocks])
        first_group, end_group = share(a.channels.ceil_div(width), a.channel_blocks, channel_block)
        start, stop = first_group * width, (end_group * width).at_most(a.channels)
        whole = stop - ((stop - start) & (width - 1))

        with k.positions(*share(a.pixels, a.pixel_blocks, pixel_block), [down.output, across.output]) as (pixel, at):
            ys, xs = _span(down, self.dilations[0], at[1]), _span(across, self.dilations[1], at[2])
            image = a.image.view(self.dtype) + at[0] * a.image_stride
            corner = image + ys.origin * down.stride + xs.origin * across.stride
            count = ys.padded * xs.padded if self.kind == "padded_mean" else (ys.end - ys.first) * (xs.end - xs.first)
            row = sink.at(pixel)

            def gather(y: Val, first: Val, end: Val, channel: Val, mask: Val | None, totals: list[Var]) -> None:
                with k.loop(first, end) as x:
                    tap = corner + y * (down.stride * self.dilations[0]) + x * (across.stride * self.dilations[1])
                    for i, total in enumerate(totals):
                        value = (tap + channel + i * k.lanes).load(k.lanes, mask).cast("float32")
                        if self.kind == "weighted":
                            weight = a.weights + (y * across.kernel + x) * a.channels + channel + i * k.lanes
                            total.set(value.fma(weight.load(k.lanes, mask), total.get))
                        else:
                            total.set(how.combine(total.get, value))

            def window(channel: Val, mask: Val | None, vectors: int = 1) -> None:
                totals = [k.var(k.floats(how.neutral)) for _ in range(vectors)]
                with k.loop(ys.first, ys.end) as y:
                    if self.long:
                        with k.loop(xs.first, xs.end, TERMS_PER_BLOCK) as x:
                            parts = [k.var(k.floats(how.neutral)) for _ in totals]
                            gather(y, x, (x + TERMS_PER_BLOCK).at_most(xs.end), channel, mask, parts)
                            for total, part in zip(totals, parts, strict=True):
                                total.set(how.combine(total.get, part.get))
                    else:
                        gather(y, xs.first, xs.end, channel, mask, totals)
                for i, total in enumerate(totals):
                    result = total.get / count.cast("float32") if self.kind.endswith("mean") else total.get
                    row.store(channel + i * k.lanes, mask, result)

            with k.loop(start, whole, width) as channel:
                window(channel, None, _VECTORS)
            k.vectors(whole, stop, window)
