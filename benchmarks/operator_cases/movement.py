"""Operators that move, pick or make elements."""

import numpy as np

from benchmarks.operator_cases.case import Draw, Node, case

case("Flatten Identity Shape Size Squeeze", lambda d: Node(d.normal(*d.image)))
case("Reshape", lambda d: Node(d.normal(*d.tokens), [1, -1, 4, 16]))
case("Unsqueeze", lambda d: Node(d.normal(*d.tokens), [0]))
case("ms.ExpandDims", lambda d: Node(d.normal(*d.tokens), np.int32(0)))
case("Transpose", lambda d: Node(d.normal(*d.image), perm=[0, 2, 3, 1]))
case("Concat", lambda d: Node(d.normal(*d.image), d.normal(*d.image), axis=1))
case("Split", lambda d: Node(d.normal(*d.tokens), axis=2, num_outputs=2, outputs=2))
case("Slice", lambda d: Node(d.normal(*d.image), [1, 1], [-1, -1], [2, 3]))
case("DynamicSlice", lambda d: Node(d.normal(*d.image), [1, 1], [-1, -1], [2, 3]), opset=9)
case("Crop", lambda d: Node(d.normal(*d.image), border=[1, 1, 1, 1]), opset=9)
case("Pad ms.Pad", lambda d: Node(d.normal(*d.image), [0, 0, 1, 1] * 2))
case("Pad", lambda d: Node(d.normal(*d.image), [0, 0, 1, 1] * 2, mode="reflect"), variant="by reflection")
case("Expand", lambda d: Node(d.normal(1, 1, *d.scores[2:]), list(d.scores)))
case("Tile", lambda d: Node(d.normal(*d.tokens), [4, 1, 1]))
case("DepthToSpace SpaceToDepth", lambda d: Node(d.normal(*d.image), blocksize=2))
case("Trilu ms.Trilu", lambda d: Node(d.normal(*d.scores)))
case("EyeLike", lambda d: Node(d.normal(*d.pick((4, 4), (512, 512)))))
case("ConstantOfShape", lambda d: Node(np.array(d.image)))
case("Range ms.Range", lambda d: Node(0, np.array(d.pick(8, 2048)), 1))
case("OneHot", lambda d: Node(d.integers(10, d.pick(4, 256)), d.pick(10, 1000), np.array([0, 1], np.float32)))
case("ms.UnfoldTensor", lambda d: Node(d.normal(1, d.pick(800, 160000)), size=400, step=160))
case("NonZero", lambda d: Node(d.mask(*d.pick((4, 4), (256, 256)))))
case("Compress", lambda d: Node(d.normal(d.pick(8, 8400), 84), d.mask(d.pick(8, 8400)), axis=0))
case("Unique", lambda d: Node(d.integers(5000, d.pick(8, 20000)), outputs=4))
case("ms.Unique", lambda d: Node(d.integers(5000, d.pick(8, 20000), dtype=np.float32), outputs=3))
case("Gather", lambda d: Node(d.weights(d.pick(10, 8000), d.tokens[2]), d.integers(d.pick(10, 8000), *d.tokens[:2])))
case("GatherElements", lambda d: Node(d.normal(*d.scores), d.integers(d.scores[3], *d.scores), axis=3))
case("GatherND ms.GatherND", lambda d: Node(d.normal(*d.image[:0:-1]), d.integers(d.image[2], d.pick(4, 2000), 2)))


def _reverse(d: Draw) -> Node:
    steps, batch, width = d.pick((4, 2, 8), (100, 8, 256))
    return Node(d.normal(steps, batch, width), d.integers(steps, batch) + 1)


def _scatter_elements(d: Draw) -> Node:
    order = np.argsort(d.normal(*d.scores))
    return Node(d.normal(*d.scores), order, d.normal(*d.scores), axis=3)


def _messages(d: Draw, reduction: str, by_rows: bool) -> Node:
    """A graph network gathers what its edges carry into its vertices."""
    vertices, edges, width = d.pick((4, 8, 4), (2708, 10556, 64))
    targets = d.integers(vertices, edges, 1)
    indices = targets if by_rows else targets.repeat(width, 1)
    return Node(d.normal(vertices, width), indices, d.normal(edges, width), reduction=reduction)


def _scatter_rows(d: Draw) -> Node:
    _, rows, width = d.tokens
    return Node(d.normal(4 * rows, width), d.rng.permutation(4 * rows)[:rows, None], d.normal(rows, width))


def _cache_update(d: Draw) -> Node:
    heads, length = d.pick((2, 8), (8, 1024))
    return Node(d.normal(1, heads, length, 64), d.normal(1, heads, 1, 64), np.array([5]))


case("ReverseSequence", _reverse)
case("Scatter", _scatter_elements, opset=10)
case("ScatterElements", _scatter_elements)
case("ScatterElements", lambda d: _messages(d, "add", by_rows=False), variant="with add")
case("ScatterElements", lambda d: _messages(d, "max", by_rows=False), variant="with max")
case("ScatterND", _scatter_rows)
case("ScatterND", lambda d: _messages(d, "add", by_rows=True), variant="with add")
case("TensorScatter", _cache_update, opset=24)
