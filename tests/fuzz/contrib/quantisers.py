"""Moves for what onnxruntime's quantiser and optimiser write."""

import numpy as np

from fuzz.contrib.inputs import MS, exact_bytes, given, small, whole
from fuzz.patterns import alike


def product(g, x, shape):
    depth, width, block = shape[-1], g.pick([1, 5, 16, 33]), g.pick([16, 32])
    match g.rng.integers(4):
        case 0:
            flipped, op = g.pick([0, 1]), g.pick(["TransposeMatMul", "FusedMatMul"])
            weights = g.weight(*(depth, width)[:: -1 if flipped else 1], scale=depth**-0.5)
            g.add(f"{MS}{op}<alpha = {g.pick([1.0, 0.5])}, transB = {flipped}>", x, weights)
        case 1:
            packed = g.constant(whole(g, np.uint8, (depth * width + 1) // 2))
            peaks = g.weight(-(-depth * width // block), scale=depth**-0.5)
            sizes = f"K = {depth}, N = {width}, block_size = {block}"
            g.add(f"{MS}MatMulBnb4<{sizes}, quant_type = {g.pick([0, 1])}>", x, packed, peaks)
        case 2:
            bits, blocks = g.pick([4, 8]), -(-depth // block)
            packed = g.constant(whole(g, np.uint8, width, blocks, block * bits // 8))
            zeros = g.optional(g.constant(whole(g, np.uint8, width, (blocks * bits + 7) // 8)))
            op = f"{MS}MatMulNBits<K = {depth}, N = {width}, block_size = {block}, bits = {bits}>"
            g.add(op, x, packed, g.weight(width, blocks, scale=2.0**-bits), *zeros)
        case _:
            left, right = whole(g, np.int16, 3, depth, limit=3000), whole(g, np.int16, depth, width, limit=3000)
            small(g, g.add(f"{MS}MatMulInteger16", g.feed(left), given(g, right)), 2**-24)


def quantised_pool(g, x, shape):
    x, *settings = exact_bytes(g)
    if (rank := g.array(x).ndim - 2) > 0:
        more = g.pick([f"pads = {[1] * 2 * rank}", f"strides = {[2] * rank}, ceil_mode = 1", f"strides = {[1] * rank}"])
        g.add("DequantizeLinear", g.add(f"{MS}NhwcMaxPool<kernel_shape = {[2] * rank}, {more}>", x), *settings)


def quantised_embedding(g, x, shape):
    ids = g.rng.integers(9, size=(g.pick([1, 2]), g.pick([1, 5])), dtype=np.int32)
    width, segments = g.pick([8, 17]), g.chance(0.5)

    def five(make):
        sizes = (9, width), (6, width), (2, width) if segments else None, (width,), (width,)
        return [g.constant(make(each)) if each else "" for each in sizes]

    tables = five(lambda sizes: whole(g, np.uint8, *sizes))
    scales, zeros = five(lambda _: np.float32(g.pick([0.01, 0.02]))), five(lambda _: whole(g, np.uint8))
    inputs = g.feed(ids), g.feed(ids % 2) if segments else "", *tables, g.pick(["", g.feed(ids % 2)])
    g.add_many(2, f"{MS}QEmbedLayerNormalization", *inputs, *scales, *zeros)


def skip_norm(g, x, shape):
    if len(shape) == 3:
        op = g.pick(["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
        g.add(f"{MS}{op}<epsilon = 0.1>", x, alike(g, shape), g.weight(shape[2]), *g.optional(g.weight(shape[2])))


QUANTISERS = [product, quantised_pool, quantised_embedding, skip_norm]
