"""The steps that pick elements, boxes and regions."""

from __future__ import annotations

from splice_fused import primitives as p
from splice_fused.generate import regions, selection
from splice_fused.layout.arguments import named
from splice_fused.layout.movement import dense_input, dense_output
from splice_fused.layout.stage import Stage, with_dense_rows
from splice_fused.layout.windows import CHANNELS_LAST, as_pixels, channels_last
from splice_fused.sizes import product, round_up, smaller

_PIXELS_PER_BIN = 32  # Turning so many channels-last costs as much as one bin read where it lies.


def emit_best(stage: Stage, op: p.Best) -> None:
    data = stage.arranged(stage.view(op.inputs[0]), with_dense_rows)
    rows, length = data.shape
    blocks = smaller(rows, stage.parts(rows * length))
    arguments = named(
        selection.BestArguments,
        data=data,
        row_stride=data.strides[0],
        rows=rows,
        length=length,
        wanted=op.output.shape[1],
        blocks=blocks,
        output=dense_output(stage, op),
    )
    stage.step(selection.Best(data.dtype, op.largest), blocks, arguments)


def emit_suppression(stage: Stage, op: p.Suppression) -> None:
    boxes, scores, max_overlap, *min_score = (dense_input(stage, tensor) for tensor in op.inputs)
    images, classes, count = op.inputs[1].shape
    arguments = named(
        selection.SuppressionArguments,
        boxes=boxes,
        scores=scores,
        max_overlap=max_overlap,
        min_score=min_score[0] if min_score else 0,
        images=images,
        classes=classes,
        length=count,
        limit=op.limit,
        room=op.output.shape[0],
        output=dense_output(stage, op),
    )
    scratch = 8 * count + 4 * selection.BOX_FIELDS * op.limit
    stage.step(selection.Suppression(op.centred, bool(min_score)), 1, arguments, scratch)


def emit_regions(stage: Stage, op: p.Regions) -> None:
    image = stage.view(op.inputs[0]).transpose(CHANNELS_LAST)
    boxes, channels, height, width = op.output.shape
    bins = boxes * height * width
    if image.has_dense_rows() or bins * _PIXELS_PER_BIN > product(image.shape[:3]):
        image = channels_last(stage, op.inputs[0])
    blocks = smaller(bins, stage.parts(bins * channels * 8))
    arguments = named(
        regions.RegionArguments,
        image=image,
        image_stride=image.strides[0],
        y_stride=image.strides[1],
        x_stride=image.strides[2],
        channel_stride=image.strides[3],
        images=image.shape[0],
        height=image.shape[1],
        width=image.shape[2],
        channels=channels,
        boxes=dense_input(stage, op.inputs[1]),
        numbers=dense_input(stage, op.inputs[2]),
        out_height=height,
        out_width=width,
        samples=op.samples,
        bins=bins,
        blocks=blocks,
    )
    epilogue, operands = stage.epilogue(op, CHANNELS_LAST, as_pixels)
    routine = regions.Regions(op.kind, op.min_extent, not image.has_dense_rows(), epilogue)
    stage.step(routine, blocks, arguments + operands, 4 * round_up(channels, stage.target.lanes))
