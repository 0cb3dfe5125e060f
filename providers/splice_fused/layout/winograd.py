"""When Winograd convolution pays, and how its work is cut into blocks."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice import reading
from splice_fused import primitives as p
from splice_fused.callouts.blocking import MULTIPLIES_PER_TASK
from splice_fused.generate import winograd
from splice_fused.generate.formats import PLAIN, Format
from splice_fused.generate.tile import Tile
from splice_fused.generate.transforms import MAX_EXACT_INPUT, Transform
from splice_fused.layout.arguments import named
from splice_fused.layout.panels import panel_vectors
from splice_fused.layout.schedule import Machine
from splice_fused.layout.stage import Stage
from splice_fused.layout.views import View, dense
from splice_fused.layout.windows import CHANNELS_LAST, as_pixels, channels_last
from splice_fused.layout.words import as_words
from splice_fused.native.cpu import l2_bytes
from splice_fused.sizes import ceil_div, hint, larger, round_up, smaller

_ASSUMED_SIDE = 28  # Of an image whose size is open. The choice must not depend on the shapes that come first.
_CYCLES_PER_WEIGHT = 1.0  # Reading a float from main memory, at 10 GB/s and 2.5 GHz.
_CYCLES_PER_POINT = 5.0  # Transforming one vector of one point, in or out, with its passage through the cache.


def best_transform(machine: Machine, op: p.Conv, weights: NDArray[Any]) -> Transform | None:
    """The cheapest of F(4,3), F(2,3) and direct (None) for one image, with weights that are not in any cache."""
    plain = all(axis.kernel == 3 and axis.stride == axis.dilation == 1 for axis in op.axes)
    filters, channels = len(weights), _words(op, weights)
    if not machine.winograd or not plain or op.groups != 1 or channels < 8:
        return None
    if op.exact and op.inputs[0].dtype != "int16":  # The CPU multiplies bytes at twice the rate.
        return None
    height, width = (axis.output if isinstance(axis.output, int) else _ASSUMED_SIDE for axis in op.axes)
    lanes = machine.target.lanes
    per_cycle = (1.5 if op.exact else 2) * lanes  # Integers take a second instruction to add.

    def cycles(size: int) -> float:
        points, tiles = (
            ((size + 2) ** 2, ceil_div(height, size) * ceil_div(width, size)) if size else (9, height * width)
        )
        multiply, fetch = tiles * channels * filters / per_cycle, channels * filters * _CYCLES_PER_WEIGHT
        if not size and machine.rounding == "operands" and not op.exact:
            multiply, fetch = multiply / 2, fetch / 2
        transform = tiles * (channels + filters) / lanes * _CYCLES_PER_POINT if size else 0
        return points * (max(multiply, fetch) + 0.25 * min(multiply, fetch) + transform)  # They overlap, but not fully.

    cheaper = (Transform(size, op.exact) for size in sorted((2, 4), key=cycles) if cycles(size) < cycles(0))
    return next((each for each in cheaper if not op.exact or _stays_exact(each, weights)), None)


def _words(op: p.Conv, weights: NDArray[Any]) -> int:
    """The words in one of the image's pixels."""
    return ceil_div(weights.shape[1], 2) if op.exact else weights.shape[1]


def _stays_exact(transform: Transform, weights: NDArray[Any]) -> bool:
    """Whether the transformed weights fit 16 bits, and every possible output the bits that are left for it."""
    with reading(weights):
        sizes = np.abs(weights, dtype=np.int16)
    growth, largest_sum = np.abs(transform.weights()).sum(1).max(), MAX_EXACT_INPUT * int(sizes.sum((1, 2, 3)).max())
    return bool(growth * sizes.max() < 2**15 and largest_sum < 2 ** (31 - transform.scale_bits))


def _packed(stage: Stage, transform: Transform, weights: NDArray[Any], channels: int, width: int) -> View:
    """The transformed weights, as [panel][point][channel][panel width]."""
    shape, matrix = (ceil_div(len(weights), width), transform.span**2, channels, width), transform.weights()

    def fill(target: NDArray[Any]) -> None:
        for i, panel in enumerate(target):
            part = weights[i * width : (i + 1) * width]
            with reading(part):
                taps = part.transpose(2, 3, 1, 0).astype(np.float64, order="C").reshape(9, -1)
            # Not by BLAS, which ends the process if it cannot get its buffers.
            points = np.einsum("pt,tc->pc", matrix, taps).reshape(len(matrix), -1, len(part))
            if transform.exact:
                for half in (0, 1):
                    every_other = points[:, half::2]
                    panel.view(np.int16)[:, : every_other.shape[1], half : 2 * len(part) : 2] = every_other
            else:
                panel[..., : len(part)] = points
        if not transform.exact:
            stage.machine.weights.flush(target)

    return dense(stage.machine.weights.packed([weights], transform, shape, fill), shape, "float32")


def emit_winograd(stage: Stage, op: p.Conv, weights: NDArray[Any], transform: Transform) -> None:
    """Add the step of a convolution by this transform."""
    filters, channels, size = len(weights), _words(op, weights), transform.size
    down, across = op.axes
    lanes, threads = stage.target.lanes, stage.machine.threads
    vectors = panel_vectors(stage.target, filters)
    width, points, tile_rows = vectors * lanes, transform.span**2, stage.target.tile_rows(vectors)
    panels, packed = ceil_div(filters, width), _packed(stage, transform, weights, channels, width)

    # A block's transformed tiles share the L2 cache with the weights if those fit, or else with their stream.
    input_row, weight_bytes = round_up(channels, lanes), hint(packed.buffer.size)
    resident = weight_bytes < l2_bytes() * 5 // 8
    room = l2_bytes() * 7 // 8 - weight_bytes if resident else l2_bytes() * 7 // 8
    fitting = room // (points * (input_row + width) * 4) // tile_rows * tile_rows
    max_tiles = min(max(fitting, tile_rows * (3 if resident else 4)), 8 * tile_rows)
    tiles = op.output.shape[0] * ceil_div(down.output, size) * ceil_div(across.output, size)
    helpers = smaller(stage.parts(tiles * points * channels * filters, MULTIPLIES_PER_TASK), threads)
    tile_blocks = ceil_div(tiles, max_tiles)
    # With few tiles, threads split the weights and each transforms all the input; with many, they split the tiles.
    column_blocks = smaller(ceil_div(helpers, tile_blocks), panels)
    sharing = ceil_div(helpers, column_blocks)
    tile_blocks = smaller(ceil_div(tile_blocks, sharing) * sharing, larger(tile_blocks, ceil_div(tiles, 3)))
    block = ceil_div(tiles, tile_blocks)
    # An odd number of cache lines apart, the points of one tile fall into different sets of the cache.
    input_point, sums_point = round_up(block * input_row, 32) + 16, round_up(block * width, 32) + 16

    image = channels_last(stage, op.inputs[0])
    image = as_words(stage, image) if op.exact else image
    arguments = named(
        winograd.WinogradArguments,
        tile=Tile(vectors, Format("halves") if op.exact else PLAIN),
        image=image,
        image_stride=image.strides[0],
        y_stride=image.strides[1],
        x_stride=image.strides[2],
        height=image.shape[1],
        width=image.shape[2],
        channels=channels,
        top=down.before,
        left=across.before,
        zeros=dense(stage.machine.weights.filled(channels), (channels,), "float32"),
        weights=packed,
        out_height=down.output,
        out_width=across.output,
        columns=filters,
        tiles=tiles,
        tile_blocks=tile_blocks,
        column_blocks=column_blocks,
        input_row=input_row,
        input_point=input_point,
        sums_point=sums_point,
    )
    epilogue, operands = stage.epilogue(op, CHANNELS_LAST, as_pixels)
    routine = winograd.Winograd(transform, vectors, channels % lanes != 0, epilogue)
    stage.step(routine, tile_blocks * column_blocks, arguments + operands, (input_point + sums_point) * points * 4)
