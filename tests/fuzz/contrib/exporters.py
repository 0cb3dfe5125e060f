"""Moves for what the exporters of other frameworks write."""

import numpy as np

from fuzz.contrib.inputs import MS, given, small, whole


def experiment(g, x, shape):
    alpha, beta = g.pick([0.5, 1.0, -2.0]), g.pick([0.25, 1.0, -1.5])
    match g.rng.integers(5):
        case 0:
            g.add(f"{g.pick(['Affine', 'ScaledTanh', 'ParametricSoftplus'])}<alpha = {alpha}, beta = {beta}>", x)
        case 1:
            g.add(f"Scale<scale = {alpha}>", x)
        case 2:
            g.add(f"ImageScaler<scale = {alpha}, bias = {[beta * i for i in range(max(shape[1], 1))]}>", x)
        case 3:
            border = [g.pick([0, 1, 2]) for _ in range(4)]
            g.add(f"Crop<border = {border}{g.pick(['', ', scale = [2, 3]'])}>", x)
        case _:
            axis = g.optional(g.ints(g.rng.integers(len(shape))))
            g.add("DynamicSlice", x, g.ints(g.pick([0, 1, -2])), g.ints(g.pick([2, -1, 99])), *axis)


def classical(g, x, shape):
    match g.rng.integers(3):
        case 0:
            metric = g.pick(["euclidean", "sqeuclidean"])
            g.add(f'{MS}CDist<metric = "{metric}">', g.add("Flatten", x), g.weight(5, int(np.prod(shape[1:]))))
        case 1:  # A heavy diagonal keeps the matrices well conditioned.
            square = g.add("MatMul", x, g.weight(shape[-1], shape[-2]))
            diagonal = g.constant(2 * shape[-2] * np.eye(shape[-2], dtype=np.float32))
            g.add(f"{MS}Inverse", g.add("Add", g.add("Tanh", square), diagonal))
        case _:
            keys = g.add("Abs", given(g, whole(g, g.pick([np.int32, np.int64]), *shape[-2:], limit=10**9)))
            hashes = g.add(f"{MS}MurmurHash3<seed = {g.pick([0, 42])}, positive = {g.pick([0, 1])}>", keys)
            g.add("Add", x, small(g, hashes, 2**-31))


def precursor(g, x, shape):
    match g.rng.integers(6):
        case 0:
            g.add(f"{MS}ExpandDims", x, given(g, np.int32(g.rng.integers(-len(shape) - 1, len(shape) + 1))))
        case 1:
            depth = g.rng.integers(1, len(shape) + 1)
            indices = g.rng.integers(shape[:depth], size=(3, depth)).astype(g.pick([np.int32, np.int64]))
            g.add(f"{MS}GatherND", x, given(g, indices))
        case 2:
            pads = [g.rng.integers(min(size, 3)) for size in 2 * shape]
            node = f'{MS}Pad<mode = "{g.pick(["constant", "reflect", "edge"])}">'
            g.add(node, x, g.ints(*pads), *g.optional(g.constant(np.float32([1.5]))))
        case 3:
            start, limit, step = (given(g, np.int32(each)) for each in (2, 2 + 3 * shape[-1], 3))
            g.add("Add", x, small(g, g.add(f"{MS}Range", start, limit, step), 0.1))
        case 4:
            g.add(f"{MS}Trilu<upper = {g.pick([0, 1])}>", x, *g.optional(given(g, np.int64(g.pick([-2, 0, 1])))))
        case _:
            g.add_many(3, f"{MS}Unique", g.feed(np.float32(whole(g, np.int8, shape[-1], limit=3))))


def resampling(g, x, shape):
    batch, channels, _, _ = shape
    match g.rng.integers(3):
        case 0:
            mode, padding = g.pick(["bilinear", "nearest", "bicubic"]), g.pick(["zeros", "border", "reflection"])
            node = f'{MS}GridSample<mode = "{mode}", padding_mode = "{padding}", align_corners = {g.pick([0, 1])}>'
            g.add(node, x, g.constant(g.normal(batch, 3, 4, 2, scale=0.7)))
        case 1:
            boxes = g.constant(np.float32(g.rng.uniform(-0.2, 1.2, (3, 4))))
            images, size = g.rng.integers(batch, size=3, dtype=np.int32), np.int32([g.pick([1, 3]), g.pick([1, 4])])
            node = f'{MS}CropAndResize<mode = "{g.pick(["bilinear", "nearest"])}", extrapolation_value = 0.5>'
            g.add(node, x, boxes, given(g, images), given(g, size))
        case _:
            weights, pads = g.weight(channels, 2, 3, 3, scale=channels**-0.5), g.ints(*g.rng.integers(2, size=4))
            node = f"{MS}ConvTransposeWithDynamicPads<strides = {[g.pick([1, 2])] * 2}>"
            g.add(node, x, weights, pads, *g.optional(g.weight(2)))


def alignment(g, x, shape):
    if g.chance(0.6):
        axis = g.rng.integers(-len(shape), len(shape))
        g.add(f"{MS}UnfoldTensor<dim = {axis}, size = {g.pick([1, 2, 3])}, step = {g.pick([1, 2])}>", x)
    else:  # Sums of whole numbers are exact, so that every runtime sees the same ties.
        g.add(f"{MS}DynamicTimeWarping", g.feed(np.float32(whole(g, np.int8, *shape[-2:], limit=9))))


EXPORTERS = [experiment, classical, precursor, precursor, resampling, resampling, alignment]
