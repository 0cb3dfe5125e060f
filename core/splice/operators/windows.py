"""The geometry of a sliding window, resolved once for every provider's convolution and pooling."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from splice.errors import InvalidArgument


@dataclass(frozen=True)
class WindowAxis:
    """Tap `k` of output `o` reads input `o * stride + k * dilation - before`.

    With `ceil_mode` the last window may reach beyond the padding; such taps never count in an average.
    """

    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    output: int


def window_axes(sizes: Sequence[Any], kernel: Sequence[int], attributes: Mapping[str, Any]) -> list[WindowAxis]:
    """Apply a node's `strides`, `dilations`, `pads`, `auto_pad` and `ceil_mode` to an input's spatial sizes.

    Sizes are ints, or a provider's symbols with the arithmetic and comparisons of ints.
    """
    rank = len(sizes)
    strides = attributes.get("strides") or [1] * rank
    dilations = attributes.get("dilations") or [1] * rank
    pads = attributes.get("pads") or [0] * (2 * rank)
    auto_pad = attributes.get("auto_pad") or "NOTSET"
    for name, values, count, minimum in (
        ("kernel_shape", kernel, rank, 1),
        ("strides", strides, rank, 1),
        ("dilations", dilations, rank, 1),
        ("pads", pads, 2 * rank, 0),
    ):
        if len(values) != count or any(value < minimum for value in values):
            raise InvalidArgument(
                f"{name} must be {count} numbers of at least {minimum} for an input with {rank} spatial axes, "
                f"but is {list(values)}."
            )
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise InvalidArgument(f"auto_pad must be NOTSET, VALID, SAME_UPPER or SAME_LOWER, but is {auto_pad!r}.")

    axes = []
    for i, (size, taps, stride, dilation) in enumerate(zip(sizes, kernel, strides, dilations, strict=True)):
        reach = (taps - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            output = (size + stride - 1) // stride
            total = (output - 1) * stride + reach - size
            if reach < stride and total < 0:
                total = 0
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        else:
            before, after = (0, 0) if auto_pad == "VALID" else (pads[i], pads[rank + i])
            ceil = attributes.get("ceil_mode") and auto_pad == "NOTSET"
            output = (size + before + after - reach + (stride - 1 if ceil else 0)) // stride + 1
            if ceil and (output - 1) * stride >= size + before:  # No window starts in the end's padding.
                output -= 1
            if output < 0 or (output == 0 and size != 0):
                raise InvalidArgument(
                    f"A window of {reach} does not fit spatial axis {i}, of size {size} with padding "
                    f"{before} + {after}. Feed a larger input."
                )
        axes.append(WindowAxis(taps, stride, dilation, before, after, output))
    return axes


def transposed_window_axes(
    sizes: Sequence[int], kernel: Sequence[int], attributes: Mapping[str, Any]
) -> tuple[list[WindowAxis], list[int]]:
    """The window of the convolution that a ConvTranspose transposes, and the spatial sizes of its own output.

    `after` is negative where `output_shape` or `output_padding` asks for more than the windows cover.
    """
    rank = len(sizes)
    auto_pad = attributes.get("auto_pad") or "NOTSET"
    plain = window_axes([2**62] * rank, kernel, {**attributes, "auto_pad": "NOTSET"})
    extras = attributes.get("output_padding") or [0] * rank
    wanted = (attributes.get("output_shape") or [None] * rank)[-rank:]
    if len(extras) != rank or len(wanted) != rank:
        raise InvalidArgument(f"output_padding and output_shape must have {rank} numbers.")
    axes, outputs = [], []
    for size, axis, extra, output in zip(sizes, plain, extras, wanted, strict=True):
        full = (size - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1 + extra
        before = axis.before
        if output is None and not auto_pad.startswith("SAME"):
            output = full - axis.before - axis.after
        else:
            output = size * axis.stride if output is None else output
            total = max(full - output, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        if output < 0:
            raise InvalidArgument(f"The padding is larger than the output, for an input of size {size}.")
        axes.append(replace(axis, before=before, after=full - extra - output - before, output=size))
        outputs.append(output)
    return axes, outputs
