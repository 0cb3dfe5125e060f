"""Every differentiable operator of the torch provider gives the slope that finite differences find."""

from itertools import islice

import numpy as np
import pytest
import torch

import splice
from splice.errors import UnsupportedOperator
from splice.model.load import load
from splice.testing.generated import families
from splice.training.graph import TrainingGraph
from splice.training.reach import _STEPS

FAMILIES = {each.operator: each for each in families() if each.type == "double" and each.operator not in _STEPS}


@pytest.mark.parametrize("operator", FAMILIES)
def test_the_gradient_is_the_slope(operator):
    checked, rng = 0, np.random.default_rng(0)
    for case in islice(FAMILIES[operator].cases(), 14):
        source, feeds = load(case.model), dict(case.feeds[0])
        floats = {name: feeds.pop(name) for name, x in case.feeds[0].items() if x.dtype == np.float64}
        if not floats or not all(0 < x.size < 9000 and (np.abs(x) < 30).all() for x in floats.values()):
            continue
        source.weights.update(floats)
        graph = TrainingGraph(source, floats, (), "cpu", splice.SessionOptions(intra_op_num_threads=1), [])
        state = {
            name: torch.tensor(x + rng.uniform(1e-3, 2e-3, x.shape), requires_grad=True) for name, x in floats.items()
        }
        try:
            plan = graph.plan(["y0"], list(floats)[:1])
            (y,) = graph.compute(plan, feeds, state, False)
        except (UnsupportedOperator, splice.errors.InvalidArgument):  # Declined, or not differentiable.
            continue
        if not (y.numel() and y.dtype == torch.float64 and y.isfinite().all() and y.requires_grad):
            continue
        mix = torch.tensor(rng.standard_normal(tuple(y.shape)))
        direction = {name: torch.tensor(rng.standard_normal(x.shape)) for name, x in floats.items()}
        gradients = torch.autograd.grad((y * mix).sum(), list(state.values()), materialize_grads=True)
        ends = [
            (graph.compute(plan, feeds, {n: x + step * direction[n] for n, x in state.items()}, False)[0] * mix).sum()
            for step in (1e-8, -1e-8)
        ]
        slope = sum((gradient * d).sum() for gradient, d in zip(gradients, direction.values(), strict=True))
        assert slope.item() == pytest.approx((ends[0] - ends[1]).item() / 2e-8, rel=1e-3, abs=1e-3), case.name
        checked += 1
    if not checked:
        pytest.skip("It has no differentiable case on torch.")
