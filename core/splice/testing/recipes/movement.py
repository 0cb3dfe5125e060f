"""Operators that move elements. They must not change a single one."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf, nan

import numpy as np

from splice.testing.judge import Tolerance
from splice.testing.recipes.draw import LARGE, RAGGED, SMALL, Array, Constant, Draw, Variant, ints, recipe

EXACT = Tolerance(slack=0)
_END = 2**63 - 1


def _awkward(d: Draw, *shape: int) -> Array:
    """A random tensor that holds the values that do not survive a trip through another type."""
    if d.dtype == bool:
        return d(*shape)
    return d.holding([nan, inf, -inf] if d.is_float else [*d.limits, d.limits[1] - 1], *shape)


@recipe("Reshape", tolerance=EXACT)
def _reshape(d: Draw) -> Iterator[Variant]:
    yield Variant("small", [_awkward(d, *SMALL), ints(5, 6)])
    yield Variant("kept and inferred sizes", [d(*SMALL), ints(0, -1, 3)])
    yield Variant("fed shape", [d(*SMALL), np.array([3, -1])], since=5)
    yield Variant("to 0-d", [d(1, 1), ints()], since=5)
    yield Variant("from 0-d", [d(), ints(1, 1)])
    yield Variant("empty", [d(3, 0), ints(0, 7)], {"allowzero": 1})


@recipe("Flatten", tolerance=EXACT)
def _flatten(d: Draw) -> Iterator[Variant]:
    for axis in (2, 0, 3):
        yield Variant(f"axis {axis}", [_awkward(d, *SMALL)], {"axis": axis})
    yield Variant("negative axis", [d(*SMALL)], {"axis": -1}, since=11)
    yield Variant("empty", [d(2, 0, 3)])


@recipe("Squeeze", tolerance=EXACT)
def _squeeze(d: Draw) -> Iterator[Variant]:
    yield Variant("small", [_awkward(d, 1, 9, 1, 5), ints(2)])
    yield Variant("all axes", [d(1, 3, 1, 5)])
    yield Variant("negative axis", [d(1, 3, 1, 1), ints(-1, 0)], since=11)
    yield Variant("to 0-d", [d(1), ints(0)])


@recipe("Unsqueeze", tolerance=EXACT)
def _unsqueeze(d: Draw) -> Iterator[Variant]:
    yield Variant("small", [_awkward(d, *SMALL), ints(1, 4)])
    yield Variant("negative axis", [d(*SMALL), ints(-1, 0, -4)], since=11)
    yield Variant("0-d", [d(), ints(0)])


@recipe("Transpose", tolerance=EXACT)
def _transpose(d: Draw) -> Iterator[Variant]:
    yield Variant("small", [_awkward(d, *SMALL)], {"perm": [1, 2, 0]})
    yield Variant("reversed", [d(*SMALL)])
    yield Variant("large ragged", [d(*LARGE)], {"perm": [1, 0]})
    yield Variant("five axes", [d(2, 3, 1, 5, 7)], {"perm": [3, 0, 4, 2, 1]})
    yield Variant("empty", [d(2, 0, 3)], {"perm": [2, 0, 1]})


@recipe("Concat", tolerance=EXACT)
def _concat(d: Draw) -> Iterator[Variant]:
    yield Variant("small", [_awkward(d, *SMALL), d(2, 1, 5), d(2, 4, 5)], {"axis": 1})
    yield Variant("negative axis", [d(3, 3, 3), d(3, 3, 3)], {"axis": -1}, since=11)
    yield Variant("large ragged", [d(*LARGE), Constant(d(LARGE[0], 3))], {"axis": 1})
    yield Variant("empty", [d(0, 5), d(2, 5)], {"axis": 0})
    yield Variant("one input", [d(*SMALL)], {"axis": 0})


@recipe("Split", tolerance=EXACT)
def _split(d: Draw) -> Iterator[Variant]:
    yield Variant("small", [_awkward(d, *SMALL), ints(1, 4)], {"axis": 2}, since=2, outputs=2)
    yield Variant("negative axis", [d(3, 3, 3), ints(1, 0, 2)], {"axis": -2}, since=11, outputs=3)
    yield Variant("equal parts", [d(6, 67)], {"num_outputs": 3} if d.opset >= 18 else {}, since=2, outputs=3)
    yield Variant("ragged", [d(*LARGE)], {"axis": 1, "num_outputs": 4}, outputs=4)


@recipe("Slice", tolerance=EXACT)
def _slice(d: Draw) -> Iterator[Variant]:
    yield Variant("small", [_awkward(d, *SMALL), ints(0, 1), ints(1, 3)])
    yield Variant("from the end", [d(*RAGGED), ints(-20), ints(_END), ints(1)])
    yield Variant("negative axis", [d(5, 5, 5), ints(1), ints(-1), ints(-2)], since=11)
    yield Variant("steps", [d(*LARGE), ints(2, 1), ints(999, 1030), ints(1, 0), ints(3, 7)], since=10)
    yield Variant("negative steps", [d(*RAGGED), ints(-2, _END), ints(-_END, 0), ints(1, 0), ints(-3, -1)], since=10)
    yield Variant("fed bounds", [d(*RAGGED), np.array([1, 5]), np.array([3, 99])], since=10)
    yield Variant("empty", [d(*SMALL), ints(2), ints(1), ints(1)])


@recipe("Gather", tolerance=EXACT)
def _gather(d: Draw) -> Iterator[Variant]:
    yield Variant("small", [_awkward(d, *SMALL), d.indices(3, 2, 4)], {"axis": 1})
    yield Variant("negative indices", [d(*RAGGED), d.indices(67, 19, negative=True)], {"axis": 1}, since=11)
    yield Variant("negative axis", [d(3, 3, 3), d.indices(3, 2)], {"axis": -1}, since=11)
    yield Variant("large ragged", [Constant(d(*LARGE)), d.indices(67, 3, 23).astype(np.int32)])
    yield Variant("0-d index", [d(*SMALL), Constant(np.array(1))], {"axis": 2})
    yield Variant("empty", [d(*SMALL), d.indices(2, 0)])


@recipe("GatherElements", tolerance=EXACT)
def _gather_elements(d: Draw) -> Iterator[Variant]:
    yield Variant("small", [_awkward(d, *SMALL), d.indices(3, 2, 4, 5)], {"axis": 1})
    yield Variant("negative axis", [d(*RAGGED), d.indices(67, 2, 71, negative=True)], {"axis": -1})
    yield Variant("empty", [d(*RAGGED), d.indices(3, 0, 67)])


@recipe("GatherND", tolerance=EXACT)
def _gather_nd(d: Draw) -> Iterator[Variant]:
    yield Variant("small", [_awkward(d, *SMALL), d.indices(2, 7, 2, negative=True)])
    yield Variant("elements", [d(*SMALL), d.indices(2, 4, 1, 3)])
    yield Variant("batches", [d(*SMALL), d.indices(3, 2, 4, 1)], {"batch_dims": 1})
    yield Variant("empty", [d(*SMALL), d.indices(2, 0, 2)])


@recipe("ScatterND")
def _scatter_nd(d: Draw) -> Iterator[Variant]:
    yield Variant("small", [_awkward(d, *SMALL), np.array([[1, 2], [0, -3]]), d(2, 5)])
    yield Variant("empty", [d(*SMALL), d.indices(2, 0, 2), d(0, 5)])
    if d.dtype != bool:
        yield Variant("sums", [d(*RAGGED), np.array([[1], [0], [1]]), d(3, 67)], {"reduction": "add"})


@recipe("ScatterElements", tolerance=EXACT)
def _scatter_elements(d: Draw) -> Iterator[Variant]:
    places = np.argsort(d.rng.random(RAGGED))[:, :9]
    yield Variant("small", [_awkward(d, *RAGGED), places, d(3, 9)], {"axis": 1})
    yield Variant("negative axis", [d(*RAGGED), places - 67, d(3, 9)], {"axis": -1})
    if d.is_float or d.is_integer:
        yield Variant("maxima", [d(*RAGGED), d.indices(3, 9, 67), d(9, 67)], {"reduction": "max"}, since=18)


@recipe("Expand", tolerance=EXACT)
def _expand(d: Draw) -> Iterator[Variant]:
    yield Variant("small", [_awkward(d, 9, 1, 5), ints(2, 1, 4, 1)])
    yield Variant("shorter shape", [d(3, 1), np.array([67])])
    yield Variant("0-d", [d(), ints(*LARGE)])
    yield Variant("empty", [d(1, 3), ints(0, 3)])


@recipe("Tile", tolerance=EXACT)
def _tile(d: Draw) -> Iterator[Variant]:
    yield Variant("small", [_awkward(d, *SMALL), ints(2, 1, 3)], since=6)
    yield Variant("empty", [d(*RAGGED), ints(0, 2)], since=6)


@recipe("Pad", tolerance=EXACT)
def _pad(d: Draw) -> Iterator[Variant]:
    for mode, since in (("constant", 2), ("reflect", 2), ("edge", 2), ("wrap", 19)):
        yield Variant(mode, [_awkward(d, 2, 5, 19), ints(0, 2, 1, 0, 0, 3)], {"mode": mode}, since=since)
    yield Variant("value", [d(*RAGGED), ints(1, 0, 2, 5), Constant(d.of(1).reshape(()))], since=2)
    yield Variant("cropping", [d(*RAGGED), ints(-1, 2, 0, -5)], since=2)
    yield Variant("negative axis", [d(3, 3, 3), ints(1, 2), None, ints(-2)], since=18)


@recipe("Trilu", tolerance=EXACT)
def _trilu(d: Draw) -> Iterator[Variant]:
    yield Variant("small", [_awkward(d, *SMALL)])
    yield Variant("ragged", [d(19, 67), Constant(np.array(-2))], {"upper": 0})


@recipe("DepthToSpace", tolerance=EXACT)
def _depth_to_space(d: Draw) -> Iterator[Variant]:
    yield Variant("small", [_awkward(d, 2, 12, 3, 5)], {"blocksize": 2})
    yield Variant("channels first", [d(1, 18, 3, 5)], {"blocksize": 3, "mode": "CRD"})


@recipe("SpaceToDepth", tolerance=EXACT)
def _space_to_depth(d: Draw) -> Iterator[Variant]:
    yield Variant("small", [_awkward(d, 2, 3, 4, 10)], {"blocksize": 2})


@recipe("Shape", "Size", tolerance=EXACT)
def _shape(d: Draw) -> Iterator[Variant]:
    for label, shape in (("small", SMALL), ("0-d", ()), ("empty", (2, 0))):
        yield Variant(label, [d(*shape)])
    yield Variant("negative axis", [d(*SMALL)], {"start": -2, "end": 9})


@recipe("Range")
def _range(d: Draw) -> Iterator[Variant]:
    for label, bounds in (("small", (1, 9, 2)), ("downwards", (7, -6, -3)), ("empty", (4, 2, 1))):
        yield Variant(label, [np.asarray(bound) for bound in d.of(*bounds)])
