"""Narrow factors of products, as words: each holds the four bytes or two 16-bit numbers that follow in depth."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice import reading
from splice_fused.generate.formats import BFLOATS, Format
from splice_fused.layout.maps import emit_copy
from splice_fused.layout.panels import Panels, as_bfloat16, by_panels, panel_vectors
from splice_fused.layout.stage import Stage
from splice_fused.layout.views import View, dense
from splice_fused.native.target import Target
from splice_fused.sizes import Size, ceil_div, product, round_up, same


def word_format(target: Target, left: str) -> Format:
    """The format of the weights that a left factor of this type is multiplied by."""
    if left == "uint16":
        return BFLOATS
    if left == "uint8":
        return Format("pairs", 2) if target.byte_products == "pairs" else Format("quads")
    return Format("signed_quads" if left == "int8" else "halves")


def numbers_per_unit(target: Target, left: str) -> int:
    """What the depth is padded to a multiple of. The weights there are 0, so integers on the left may be anything."""
    return 4 // np.dtype(left).itemsize * word_format(target, left).unit


def as_words(stage: Stage, view: View) -> View:
    """The view with whole units of words in its last axis, after a copy if need be."""
    *lead, depth = view.shape
    per_word, padded = 4 // view.itemsize, round_up(depth, numbers_per_unit(stage.target, view.dtype))
    places = [view.offset, *(stride for stride, size in zip(view.strides, lead, strict=False) if not same(size, 1))]
    aligned = all(same(place // per_word * per_word, place) for place in places)
    if not (same(padded, depth) and view.has_dense_rows() and aligned):
        source, view = view, stage.fresh((*lead, padded), view.dtype)
        if product(source.shape) != 0:
            emit_copy(stage, source, view.slice(len(lead), 0, depth))
            clear_rest(stage, view, depth)
    strides = (*(stride // per_word for stride in view.strides[:-1]), 1)
    return View(view.buffer, "float32", (*lead, padded // per_word), strides, view.offset // per_word)


def clear_rest(stage: Stage, view: View, depth: Size) -> None:
    """Zero the last axis from `depth` on if it holds bfloat16, since a NaN there would survive a weight of 0."""
    if view.dtype == "uint16" and view.shape[-1] != depth:
        rest = view.slice(len(view.shape) - 1, depth, view.shape[-1] - depth)
        emit_copy(stage, dense(stage.machine.weights.filled(1, 0, "uint16"), (1,), "uint16").expand(rest.shape), rest)


def pair_panels(stage: Stage, factors: Sequence[NDArray[Any]]) -> Panels:
    """Round constant factors to bfloat16, and pack them side by side. Each is shaped as for `word_panels`."""
    *lead, run, _ = factors[0].shape
    columns = sum(factor.shape[-1] for factor in factors)
    vectors = panel_vectors(stage.target, columns)
    width, words = vectors * stage.target.lanes, ceil_div(run, 2)
    shape = (*lead[:2], ceil_div(columns, width), math.prod(lead[2:]) * words, width)

    def fill(panels: NDArray[Any]) -> None:
        for panel, lanes, part in by_panels(factors, width):
            target = panels[:, :, panel].reshape(*lead, words, width)[..., lanes]
            target[...] = paired(part)

    buffer = stage.machine.weights.packed(factors, BFLOATS, shape, fill, "uint32")
    return Panels(dense(buffer, shape, "uint32"), vectors, columns, BFLOATS)


def paired(numbers: NDArray[Any]) -> NDArray[np.uint32]:
    """Floats as [..., depth, column], rounded to bfloat16 and made into words."""
    halves = as_bfloat16(numbers)
    words = halves[..., ::2, :].astype(np.uint32)
    words[..., : numbers.shape[-2] // 2, :] |= halves[..., 1::2, :].astype(np.uint32) << 16
    return words


def word_panels(stage: Stage, factor: NDArray[Any], left: str, narrow: bool = False) -> Panels:
    """Pack constant integers, given as [outer][inner][taps, in any number of axes][run][column].

    With `narrow`, bytes stay bytes even if they are multiplied in 16 bits.
    """
    *lead, run, columns = factor.shape
    form, vectors = word_format(stage.target, left), panel_vectors(stage.target, columns)
    if narrow and form.kind == "halves" and factor.dtype == np.int8:
        form = Format("halves", bits=16)
    dtype = np.dtype(np.int16 if form.kind == "halves" and not form.is_narrow else np.int8)
    per_word = 4 // np.dtype(left).itemsize
    width, per_unit = vectors * stage.target.lanes, numbers_per_unit(stage.target, left)
    count, units = ceil_div(columns, width), math.prod(lead[2:]) * ceil_div(run, per_unit)
    shape = (*lead[:2], count, units, form.unit_bytes(width) // 4)

    def fill(panels: NDArray[Any]) -> None:
        padded = np.zeros((*lead, round_up(run, per_unit), count * width), dtype)
        with reading(factor):
            padded[..., :run, :columns] = factor
        words = padded.reshape(-1, units, form.unit, per_word, count, width)
        panels = panels.reshape(-1, *shape[2:])
        numbers = panels.view(dtype)[..., : form.unit * width * per_word]
        target = numbers.reshape(-1, count, units, form.unit, width, per_word)
        for i in range(per_word):
            target[..., i] = words[:, :, :, i].transpose(0, 3, 1, 2, 4)
        if form.kind == "pairs":
            panels[..., 2 * width] = _addable(words).swapaxes(1, 2)

    buffer = stage.machine.weights.packed([factor], form, shape, fill, "uint32")
    return Panels(dense(buffer, shape, "uint32"), vectors, columns, form)


def _addable(words: NDArray[np.int8]) -> NDArray[np.bool]:
    """For each unit and panel, whether 255 times the four weights that share a sum fit 16 bits.

    Those of one sign add up to half of the sum of their sizes and the size of their total.
    """
    total, sizes = np.zeros((2, *words.shape[:2], 2, *words.shape[4:]), np.int16)
    for word, byte in np.ndindex(2, 2):
        part = words[:, :, word, byte::2]
        total += part
        sizes += np.abs(part).view(np.uint8)
    return (sizes + np.abs(total)).max((2, 4)) <= 256
