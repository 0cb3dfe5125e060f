import re

import numpy as np
import pytest

from splice.errors import InvalidArgument, UnsupportedOperator
from splice.testing.random_graph import RandomGraph
from support.models import Level, alone, assert_close, fused, session

# The only reasons for which fused may refuse a shape other than the one that a graph was built for.
KNOWN_LIMITS = "no kernel for (an empty input|padding in the mode 'reflect' that is longer than its axis)"


@pytest.mark.parametrize("seed", [*range(40), 1072])
def test_fused_agrees_with_numpy(seed):
    check(seed)


def check(seed, target=None):
    g = RandomGraph(seed)
    reference = session(g.model, "numpy")
    level = Level.ORT_DISABLE_ALL if seed % 5 == 0 else Level.ORT_ENABLE_ALL
    # Guard pages find stray accesses; only the real arena finds buffers that are reused too early.
    sessions = [fused(g.model, target, graph_optimization_level=level), alone(g.model, ("fused", {"target": target}))]
    x = g.feeds["x"]
    for feed in (x, x[:1], np.concatenate([x, -x], -1), x[:0], x):
        try:
            want = reference.run(None, {"x": feed})
        except InvalidArgument:  # The graph does not fit this shape.
            assert feed is not x
            continue
        for each in sessions:
            try:
                got = each.run(None, {"x": feed})
            except UnsupportedOperator as error:
                assert feed is not x and re.search(KNOWN_LIMITS, str(error)), error
            else:
                assert_close(got, want, 1e-4, min_scale=1)  # Terms near 1 may cancel to 0.
