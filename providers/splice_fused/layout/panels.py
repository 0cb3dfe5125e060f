"""A product's right factor, cut into panels as wide as the register tile."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from splice import reading
from splice_fused.generate import gemm
from splice_fused.generate.formats import DOUBLE, PLAIN, Format
from splice_fused.layout.arguments import named
from splice_fused.layout.stage import Stage
from splice_fused.layout.views import View, dense
from splice_fused.layout.weights import Weights, pieces
from splice_fused.native.target import Target
from splice_fused.sizes import Size, ceil_div, product, same

_MIN_NARROWED = 1 << 16  # Elements. Fewer stay in the cache anyway.
_ROUNDED = "rounded to bfloat16"
_HALVES = {"bfloat16": Format("bfloat16", bits=16), "float16": Format("float16", bits=16)}


def panel_vectors(target: Target, columns: Size, form: Format = PLAIN) -> int:
    """The width of tile that wastes least. A narrower one loads more per multiplication."""
    widest = target.tile_vectors // 2 if form == DOUBLE else target.tile_vectors
    if not isinstance(columns, int):
        return widest

    def cost(vectors: int) -> float:
        return ceil_div(columns, vectors * target.lanes) * (vectors + 0.3)

    return min(range(widest, 0, -1), key=cost)


@dataclass(frozen=True)
class Panels:
    """A packed right factor.

    `view` is [outer][inner][panel][depth][width]. For blocks and bytes, the last two only give the size.
    """

    view: View
    vectors: int
    columns: Size
    format: Format = PLAIN


class _Inexact(Exception):
    """A weight does not fit the narrower type."""


def constant_panels(
    stage: Stage, form: object, factors: Sequence[NDArray[Any]], *, narrow: bool = False, roundable: bool = False
) -> Panels:
    """Pack constant `factors` side by side. Each is [outer][inner][depth, in any number of axes][column].

    With `narrow`, weights that all fit 16 bits are stored so. So are `roundable` ones, if the user asks for bfloat16.
    """
    first, columns = factors[0], sum(factor.shape[-1] for factor in factors)
    plain = DOUBLE if first.dtype == np.float64 else PLAIN
    vectors = panel_vectors(stage.target, columns, plain)
    width = vectors * stage.target.lanes
    shape = (*first.shape[:2], ceil_div(columns, width), int(np.prod(first.shape[2:-1])), width)
    weights = stage.machine.weights
    if roundable and stage.machine.rounding != "nothing" and plain == PLAIN and first.size >= _MIN_NARROWED:
        buffer = weights.packed(factors, (form, _ROUNDED), shape, partial(_fill, weights, factors, _ROUNDED), "uint16")
        return Panels(dense(buffer, shape, "uint16"), vectors, columns, _HALVES["bfloat16"])
    options = [(plain, plain.word)]
    if narrow and plain == PLAIN and first.size >= _MIN_NARROWED:
        kinds = ["bfloat16", "float16"] if stage.target.reads_float16 else ["bfloat16"]
        options = [(_HALVES[kind], "uint16") for kind in kinds] + options
    known = [(format_, dtype) for format_, dtype in options if weights.known(factors, (form, format_), shape, dtype)]
    candidates = known or [(format_, dtype) for format_, dtype in options if _may_fit(first, format_.kind)]
    for format_, dtype in candidates:
        fill = partial(_fill, weights, factors, format_.kind)
        try:
            buffer = weights.packed(factors, (form, format_), shape, fill, dtype)
        except _Inexact:
            continue
        return Panels(dense(buffer, shape, dtype), vectors, columns, format_)
    raise AssertionError("float32 holds any weights")


def _may_fit(factor: NDArray[Any], kind: str) -> bool:
    """Whether a corner of the factor fits the type exactly: a quick look, before any memory is spent."""
    if kind in _HALVES:
        with reading(factor), np.errstate(all="ignore"):
            try:
                _narrowed(factor[(0,) * (factor.ndim - 2)][:16, :16], kind)
            except _Inexact:
                return False
    return True


def _narrowed(part: NDArray[Any], kind: str) -> NDArray[Any]:
    """The weights as panels of this kind store them. Raises _Inexact if that would change one."""
    if kind == _ROUNDED:
        return as_bfloat16(part)
    if kind not in _HALVES:
        return part
    if part.dtype.name == kind:
        return part.view(np.uint16)
    wide = part.astype(np.float32, copy=False)
    if kind == "bfloat16":
        words = wide.view(np.uint32).copy(order="K")  # The checks are faster on a dense copy.
        if np.bitwise_or.reduce(words, None) & 0xFFFF:
            raise _Inexact
        return np.right_shift(words, 16, out=words)
    halves = wide.astype(np.float16)
    if not np.array_equal(halves, wide):
        raise _Inexact
    return halves.view(np.uint16)


def as_bfloat16(numbers: NDArray[Any]) -> NDArray[np.uint16]:
    """The bits of the nearest bfloat16 numbers."""
    return numbers.astype(np.float32, copy=False).astype(ml_dtypes.bfloat16).view(np.uint16)


def by_panels(factors: Sequence[NDArray[Any]], width: int) -> Iterator[tuple[int, slice, NDArray[Any]]]:
    """The factors' columns in parts, each with its panel and its lanes there."""
    start = 0
    for factor in factors:
        columns = factor.shape[-1]
        by_columns = factor.strides[-1] == max(factor.strides)  # Then a range of columns is one piece of the file.
        for piece in pieces(columns, factor.nbytes) if by_columns else [slice(0, columns)]:
            at, stop = piece.start, min(piece.stop, columns)
            with reading(factor[..., piece]):
                while at < stop:
                    panel, lane = divmod(start + at, width)
                    part = factor[..., at : min(at + width - lane, stop)]
                    yield panel, slice(lane, lane + part.shape[-1]), part
                    at += part.shape[-1]
        start += columns


def _fill(store: Weights, factors: Sequence[NDArray[Any]], kind: str, panels: NDArray[Any]) -> None:
    """Copy the factors' columns into the panels."""
    width = panels.shape[-1]
    for panel, lanes, part in by_panels(factors, width):
        panels[:, :, panel].reshape(*part.shape[:-1], width)[..., lanes] = _narrowed(part, kind)
    if kind == "float32":
        store.flush(panels)


def packed_at_run_time(stage: Stage, right: View, form: Format = PLAIN) -> Panels:
    """Add a step that packs a right factor that is no constant, given as [outer][inner][depth][column]."""
    for axis in (0, 1):  # What is broadcast is packed once.
        if same(right.strides[axis], 0):
            right = right.slice(axis, 0, 1)
    outer, inner, depth, columns = right.shape
    vectors = panel_vectors(stage.target, columns, form)
    width = vectors * stage.target.lanes
    target = stage.fresh((outer, inner, ceil_div(columns, width), depth, width), form.word)
    arguments = named(
        gemm.PackArguments,
        source=right,
        outer_stride=right.strides[0],
        inner_stride=right.strides[1],
        depth_stride=right.strides[2],
        column_stride=right.strides[3],
        target=target,
        inner_batch=inner,
        depth=depth,
        columns=columns,
    )
    stage.step(gemm.Pack(vectors, not right.has_dense_rows(), form.word), product(target.shape[:3]), arguments)
    return Panels(target, vectors, columns, form)
