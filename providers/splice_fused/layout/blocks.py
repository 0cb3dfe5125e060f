"""Products with MatMulNBits' weights, which stay packed: in floats, or with a left factor that is rounded to bytes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from splice import reading
from splice_fused import primitives as p
from splice_fused.callouts.blocking import MULTIPLIES_PER_TASK
from splice_fused.generate import blocks
from splice_fused.generate.formats import Format
from splice_fused.layout.arguments import named
from splice_fused.layout.movement import dense_output
from splice_fused.layout.panels import Panels, panel_vectors
from splice_fused.layout.products import emit_gemm
from splice_fused.layout.stage import Stage, with_dense_rows
from splice_fused.layout.views import View, dense
from splice_fused.layout.weights import pieces
from splice_fused.native.cpu import l2_bytes
from splice_fused.sizes import ceil_div, larger, product, smaller

_SCALE_TYPES: dict[Any, Any] = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "float32": np.float32}
_MIN_TILES = 4  # In a block of rows. Each block reads all of its weights again.
_FETCH = 8  # Fetching a weight takes as long as so many uses of it.


def emit_rounded_blocks(stage: Stage, op: p.RoundedBlocks) -> None:
    *lead, depth = op.inputs[0].shape
    rows = product(lead)
    source = stage.arranged(stage.view(op.inputs[0]), lambda view: with_dense_rows(view.reshape((rows, depth))))
    tasks = stage.parts(rows * depth)
    arguments = named(
        blocks.RoundArguments,
        source=source,
        source_row=source.strides[0],
        target=dense_output(stage, op),
        rows=rows,
        blocks=depth // op.block,
        tasks=tasks,
    )
    stage.step(blocks.RoundBlocks(blocks.Blocks(op.bits, op.block, op.centred)), tasks, arguments)


def emit_block_product(stage: Stage, op: p.BlockProduct) -> None:
    if op.rounded:
        _emit_in_integers(stage, op)
        return
    left, rows = stage.view(op.inputs[0]), product(op.output.shape[:-1])
    left = stage.arranged(left, lambda view: with_dense_rows(view.reshape((1, 1, rows, view.shape[-1]))))
    epilogue = stage.epilogue(op, range(len(op.output.shape)), lambda v: v.reshape((1, 1, rows, op.output.shape[-1])))
    emit_gemm(stage, left, _float_panels(stage, op), epilogue)


def _emit_in_integers(stage: Stage, op: p.BlockProduct) -> None:
    rows, columns = product(op.output.shape[:-1]), op.output.shape[-1]
    form, panels = _integer_panels(stage, op)
    count, block_count, block_bytes = panels.shape
    panel_bytes = block_count * block_bytes
    assert isinstance(panel_bytes, int)
    epilogue, operands = stage.epilogue(op, range(len(op.output.shape)), lambda view: view.reshape((rows, columns)))
    parts = stage.parts(larger(rows, _FETCH) * op.depth * columns, MULTIPLIES_PER_TASK)
    row_blocks = smaller(parts, ceil_div(rows, _MIN_TILES * blocks.tile_rows(stage.target)))
    column_blocks = smaller(ceil_div(parts, row_blocks), count)
    arguments = named(
        blocks.BlockGemmArguments,
        tile=blocks.BlockTile(form),
        left=stage.view(op.inputs[0]),
        row_words=op.inputs[0].shape[-1],
        weights=panels,
        panel_bytes=panel_bytes,
        blocks=block_count,
        rows=rows,
        columns=columns,
        row_blocks=row_blocks,
        column_blocks=column_blocks,
        group=max(l2_bytes() // 2 // panel_bytes, 1),
    )
    stage.step(blocks.BlockGemm(epilogue), row_blocks * column_blocks, arguments + operands)


class _Weights:
    """MatMulNBits' constants, each with a row for a column of the product."""

    def __init__(self, op: p.BlockProduct) -> None:
        self.sources = [tensor.constant for tensor in op.inputs[1:] if tensor.constant is not None]
        columns = op.output.shape[-1]
        assert isinstance(columns, int)
        self.columns, self.bits = columns, op.bits
        self.packed, self.scales, *self.zeros = (each.reshape(columns, -1) for each in self.sources)
        self.blocks = self.scales.shape[1]

    def words(self, part: slice) -> NDArray[Any]:
        with reading(self.packed[part]):
            return (
                np.array(self.packed[part], order="C")
                .view("<u4")
                .reshape(-1, self.blocks, self.packed.shape[1] // self.blocks // 4)
            )

    def factors(self, part: slice, dtype: Any = np.float32) -> NDArray[Any]:
        with reading(self.scales[part]):
            return self.scales[part].astype(dtype)[..., None]

    def offsets(self, part: slice) -> NDArray[Any]:
        """What the number 0 stands for."""
        zeros = np.full((1, 1), 2.0 ** (self.bits - 1))
        if self.zeros:
            with reading(self.zeros[0]):
                zeros = self.zeros[0][part].copy()
        if zeros.dtype == np.uint8:  # Several to a byte, low bits first.
            shifts = np.arange(0, 8, self.bits, dtype=np.uint8)
            zeros = ((zeros[..., None] >> shifts) & (2**self.bits - 1)).reshape(len(zeros), -1)
        return (-self.factors(part) * zeros[:, : self.blocks, None]).astype(np.float32)

    def fit(self, dtype: Any) -> bool:
        """Whether the type holds every scale exactly."""
        with np.errstate(all="ignore"):
            parts = (slice(0, 1), slice(1, None))  # A first row usually tells.
            return all(
                np.array_equal(self.factors(part, dtype).astype(np.float32), self.factors(part)) for part in parts
            )

    def fill(self, panels: NDArray[Any], width: int, fields: Callable[[slice], Sequence[NDArray[Any]]]) -> None:
        """Lay out each block of each panel: the fields in turn, each as [number][column]."""
        target = panels.view(np.uint8).reshape(
            -1, self.blocks, panels.nbytes // self.blocks // ceil_div(self.columns, width)
        )
        for piece in pieces(len(target), target.nbytes):
            start, own = 0, target[piece]
            for field in fields(slice(piece.start * width, piece.stop * width)):
                if missing := len(own) * width - len(field):
                    field = np.concatenate([field, np.zeros((missing, *field.shape[1:]), field.dtype)])
                size = field.shape[2] * field.itemsize * width
                by_panels = (
                    field.view(f"u{field.itemsize}").reshape(len(own), width, self.blocks, -1).transpose(0, 2, 3, 1)
                )
                own[..., start : start + size].view(by_panels.dtype).reshape(by_panels.shape)[...] = by_panels
                start += size


def _float_panels(stage: Stage, op: p.BlockProduct) -> Panels:
    """Each block of a column is its scale, its offset, and its words as they are."""
    given = _Weights(op)
    vectors = panel_vectors(stage.target, given.columns)
    width = vectors * stage.target.lanes
    shape = (1, 1, ceil_div(given.columns, width), given.blocks * (2 + op.block * op.bits // 32), width)

    def fill(panels: NDArray[Any]) -> None:
        given.fill(panels, width, lambda part: [given.factors(part), given.offsets(part), given.words(part)])

    view = dense(
        stage.machine.weights.packed(given.sources, ("blocks", op.bits), shape, fill, "uint32"), shape, "uint32"
    )
    return Panels(view, vectors, given.columns, Format("blocks", op.block, op.bits))


def _integer_panels(stage: Stage, op: p.BlockProduct) -> tuple[blocks.Blocks, View]:
    """The encoding, and the panels as [panel][block][byte]. Scales take 16 bits if that changes none."""
    given, store, width = _Weights(op), stage.machine.weights, blocks.VECTORS * stage.target.lanes
    kinds = [kind for kind in _SCALE_TYPES if kind != "float16" or stage.target.reads_float16]
    forms = [blocks.Blocks(op.bits, op.block, not given.zeros, kind) for kind in kinds]

    def shape_of(form: blocks.Blocks) -> tuple[int, int, int]:
        return ceil_div(given.columns, width), given.blocks, width * form.column_bytes

    known = (each for each in forms if store.known(given.sources, each, shape_of(each), "uint8"))
    fitting = (each for each in forms if given.fit(_SCALE_TYPES[each.scales]))
    form = next(known, None) or next(fitting, forms[-1])

    def fields(part: slice) -> list[NDArray[Any]]:
        offsets = [] if form.centred else [given.offsets(part)]
        return [given.words(part), given.factors(part, _SCALE_TYPES[form.scales]), *offsets]

    buffer = store.packed(
        given.sources, form, shape_of(form), lambda panels: given.fill(panels, width, fields), "uint8"
    )
    return form, dense(buffer, shape_of(form), "uint8")
