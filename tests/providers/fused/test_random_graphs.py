import numpy as np
import pytest

from splice.errors import InvalidArgument, UnsupportedOperator
from splice.testing.random_graph import RandomGraph
from support.models import Level, assert_close, fused, session


@pytest.mark.parametrize("seed", [*range(40), 1072])
def test_fused_agrees_with_numpy(seed):
    check(seed)


def check(seed, target=None):
    g = RandomGraph(seed)
    reference = session(g.model, "numpy")
    level = Level.ORT_DISABLE_ALL if seed % 5 == 0 else Level.ORT_ENABLE_ALL
    # Guard pages find stray accesses; only the real arena finds buffers that are reused too early.
    sessions = [fused(g.model, target, graph_optimization_level=level), session(g.model, ("fused", {"target": target}))]
    x = g.feeds["x"]
    for feed in (x, x[:1], np.concatenate([x, -x], -1), x[:0], x):
        try:
            want = reference.run(None, {"x": feed})
        except InvalidArgument:
            continue
        for each in sessions:
            try:
                got = each.run(None, {"x": feed})
            except UnsupportedOperator:  # Such as resizing an empty batch.
                assert feed is not x
            else:
                assert_close(got, want, 1e-4, least_scale=1)  # Terms near 1 may cancel to 0.
