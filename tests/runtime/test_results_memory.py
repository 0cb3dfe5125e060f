"""Results are the caller's, also on the short way through a run and from pooled memory."""

import numpy as np
import pytest

import splice
from splice.errors import InvalidArgument
from support.models import alone, assert_close, graph, normal

LARGE = {"x": normal(600, 512)}


def address(array):
    return array.ctypes.data


def test_memory_comes_back_only_when_every_view_is_gone():
    pool = splice.ResultPool()
    first = pool.empty((600, 512), np.float32)
    place, view = address(first), first[3:].T
    del first
    second = pool.empty((600, 512), np.float32)
    assert address(second) != place
    del view
    assert address(pool.empty((610, 512), np.float32)) == place


@pytest.mark.parametrize("options", [None, splice.RunOptions()])
def test_large_results_reuse_memory_and_keep_their_values(options):
    opened = alone(graph("y = Neg(x)", LARGE), "fused")
    (kept,) = opened.run(None, LARGE, options)
    (dropped,) = opened.run(None, {"x": kept}, options)
    place = address(dropped)
    del dropped
    (again,) = opened.run(None, {"x": kept * 2}, options)
    opened.close()
    assert address(again) == place and again.flags.writeable
    assert_close([kept, again], [-LARGE["x"], LARGE["x"] * 2], 0)


def test_repeated_runs_give_what_is_named_and_check_their_feeds():
    feeds = {"x": normal(4, 6), "unread": normal(1)}
    opened, x = alone(graph("y = Neg(x) z = Identity(x)", feeds, "z y"), "fused"), feeds["x"]
    wanted = {"y": -x, "z": x}
    for names in (None, ["y"], ["y", "z"], ("z", "y"), [], ["y", "y"]) * 2:
        results = opened.run(names, feeds | {"x": np.asfortranarray(x)})
        assert_close(results, [wanted[name] for name in names or "zy"], 0)
        assert not any(np.shares_memory(a, b) for i, a in enumerate(results) for b in (x, *results[:i]))
    for wrong in ({"x": x.astype(float)}, {"x": x.T}, {"unread": normal(2)}, {"other": x}):
        with pytest.raises(InvalidArgument, match=f"{next(iter(wrong))}'"):
            opened.run(None, feeds | wrong)
