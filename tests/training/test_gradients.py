"""The gradient that training finds through each operator is the slope that finite differences find on numpy."""

from functools import cache

import numpy as np
import pytest
import torch

import splice
from splice.errors import InvalidArgument, UnsupportedOperator
from splice.model.files import ModelFiles
from splice.model.load import load
from splice.testing.case import Case
from splice.testing.generated import families
from splice.testing.reference import reference_session
from splice.training.graph import TrainingGraph
from support.models import assert_close, graph

WITH_GRADIENT = """
    Abs Acos Acosh Add Asin Asinh Atan Atanh AveragePool BatchNormalization Cast Celu Clip Concat Conv ConvTranspose
    Cos Cosh CumSum DepthToSpace Div Einsum Elu Erf Exp Expand Expm1 Flatten GRU Gather GatherElements GatherND Gelu
    Gemm GlobalAveragePool GlobalMaxPool GridSample HardSigmoid HardSwish Identity InstanceNormalization LSTM
    LayerNormalization LeakyRelu Log Log1p LogSoftmax MatMul Max MaxPool Mean Min Mish Mod Mul Neg PRelu Pad Pow
    RMSNormalization RNN Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize RoiAlign ScatterElements ScatterND Selu Sigmoid Sin Sinh
    Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Swish Tan Tanh Tile TopK Transpose Trilu
    Unsqueeze Where
"""
STEP_FUNCTIONS = """
    ArgMax ArgMin Ceil Equal Floor Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Round Shape Sign Size
"""
READ_AS_NUMBERS = ["Range"]  # Its inputs decide a size, so torch reads them as plain numbers.

# The kit has no float64 cases of these, since their statistics are float32 unless `stash_type` says otherwise.
NORMS = {
    "LayerNormalization": "y0 = LayerNormalization<axis = 1, stash_type = 11>(x, scale, bias)",
    "RMSNormalization": "y0 = RMSNormalization<axis = 1, stash_type = 11>(x, scale)",
}
MAX_ELEMENTS, MAX_VALUE = 9000, 30  # Beyond these, the rounding of the sum hides the slope.
STEP = 1e-8


@cache
def float64_families():
    return {family.operator: family for family in families() if family.type == "double"}


def cases_of(operator, rng):
    if operator not in NORMS:
        return float64_families()[operator].cases()
    shapes = {"x": (2, 3, 5), "scale": (3, 5), "bias": (3, 5)}
    feeds = {name: rng.standard_normal(shape) for name, shape in shapes.items() if name in NORMS[operator]}
    return [Case(operator, operator, graph(NORMS[operator], feeds, "y0", opset=23), [feeds])]


def floats_and_others(case):
    floats = {name: x for name, x in case.feeds[0].items() if x.dtype == np.float64}
    return floats, {name: x for name, x in case.feeds[0].items() if name not in floats}


def smooth(x, rng):
    """The array without NaN or large values, and moved off the ties and kinks that the kit aims at."""
    return np.asarray(np.where(np.abs(x) < MAX_VALUE, x, 0.7) + rng.uniform(1e-3, 2e-3, x.shape))


def planned(case, floats):
    """The case's graph with its float feeds as weights, and a plan in which a gradient must reach the first."""
    source = load(ModelFiles(case.model))
    source.weights.update(floats)
    graph = TrainingGraph(source, floats, (), "cpu", splice.SessionOptions(intra_op_num_threads=1), [])
    return graph, graph.plan(["y0"], list(floats)[:1])


def test_every_operator_that_the_kit_feeds_float64_is_listed():
    assert float64_families().keys() <= {*WITH_GRADIENT.split(), *STEP_FUNCTIONS.split(), *READ_AS_NUMBERS}


@pytest.mark.parametrize("operator", WITH_GRADIENT.split())
def test_the_gradient_is_the_slope(operator):
    """The reference alone decides which cases have a slope. Training must take every one of those."""
    checked, rng = 0, np.random.default_rng(0)
    for case in cases_of(operator, rng):
        floats, feeds = floats_and_others(case)
        if not floats or not all(0 < x.size < MAX_ELEMENTS for x in floats.values()):
            continue
        floats = {name: smooth(x, rng) for name, x in floats.items()}
        reference = reference_session(case.model)
        want = reference.run(None, feeds | floats)[0]
        if not (want.size and want.dtype == np.float64 and np.isfinite(want).all()):
            continue
        mix = rng.standard_normal(want.shape)
        direction = {name: rng.standard_normal(x.shape) for name, x in floats.items()}
        ahead, behind = (
            reference.run(None, feeds | {n: np.asarray(x + step * direction[n]) for n, x in floats.items()})[0]
            for step in (STEP, -STEP)
        )
        slope = ((ahead - behind) * mix).sum() / (2 * STEP)

        graph, plan = planned(case, floats)
        state = {name: torch.tensor(x, requires_grad=True) for name, x in floats.items()}
        (y,) = graph.compute(plan, feeds, state, False)
        assert_close([y.detach().numpy()], [want], 1e-9)
        gradients = torch.autograd.grad((y * torch.tensor(mix)).sum(), list(state.values()), materialize_grads=True)
        got = sum((gradient.numpy() * direction[name]).sum() for name, gradient in zip(state, gradients, strict=True))
        assert got == pytest.approx(slope, rel=1e-3, abs=1e-3), case.name
        checked += 1
    assert checked


@pytest.mark.parametrize("operator", STEP_FUNCTIONS.split())
def test_a_step_function_is_refused(operator):
    case = next(float64_families()[operator].cases())
    with pytest.raises(InvalidArgument, match="No gradient can reach 'x0'"):
        planned(case, floats_and_others(case)[0])


@pytest.mark.parametrize("operator", READ_AS_NUMBERS)
def test_a_gradient_that_torch_would_lose_is_refused(operator):
    case = next(float64_families()[operator].cases())
    with pytest.raises(UnsupportedOperator, match=r"No gradient can reach 'x0' through .*does not differentiate"):
        planned(case, floats_and_others(case)[0])
