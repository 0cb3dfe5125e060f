"""A plan is plain data, and all that the runtime needs beside it is the compiler's one method."""

import gc
import pickle
import types
from dataclasses import replace

import numpy as np
import pytest

import splice
from splice.runtime.members import Member
from splice.runtime.plan import Plan, PlannedPartition, PlanRequest
from splice.runtime.runner import Runner, Services
from splice.runtime.uploads import Uploads
from splice.runtime.wiring import Move, Wiring
from support.device import FakeDevice
from support.models import graph, normal, session

X = normal(2, 3)
FEEDS = {"x": X, "c": np.array(True)}
BRANCHING = graph(
    """a = Add(x, w) b = Asinh(a)
    y = If<then_branch = t () => (p) { p = Relu(b) }, else_branch = e () => (q) { q = Neg(b) }>(c)""",
    FEEDS,
    w=normal(3),
)
WANT = np.maximum(np.arcsinh(X + normal(3)), 0)


def without_kernels(plan):
    return replace(plan, kernels=(), bodies={key: without_kernels(body) for key, body in plan.bodies.items()})


def reachable(root):
    seen, stack = {}, [root]
    while stack:
        each = stack.pop()
        if id(each) not in seen and not isinstance(each, type):
            seen[id(each)] = each
            stack += gc.get_referents(each)
    return seen.values()


@pytest.mark.parametrize("provider", ["numpy", "fused", "torch", "device"])
def test_a_plan_apart_from_its_kernels_holds_nothing_of_the_graph(provider):
    chosen = FakeDevice("card").provider(Add=np.add) if provider == "device" else provider
    plan = without_kernels(session(BRANCHING, chosen)._opened.engine.plan)
    assert len(plan.bodies) == 2
    kinds = {type(each) for each in reachable(plan)}
    assert {kind.__module__.partition(".")[0] for kind in kinds} <= {"builtins", "numpy", "splice"}
    own = {kind.__module__ for kind in kinds if kind.__module__.startswith("splice")}
    assert own == {"splice.runtime.plan", "splice.runtime.ports"}
    assert not kinds & {types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType}


def test_a_copy_of_a_plans_data_runs_and_explains_the_same():
    opened = session(BRANCHING, "fused")
    engine = opened._opened.engine
    copy = replace(pickle.loads(pickle.dumps(without_kernels(engine.plan))), kernels=engine.plan.kernels)
    services = engine.services._replace(compiler=None)
    np.testing.assert_allclose(Runner(copy, services, pytest.fail).run(FEEDS)[0], WANT, rtol=1e-6)
    assert splice.Explanation(copy, ()).to_dict() == opened.explain().to_dict()


def test_a_compiler_that_has_not_seen_a_plan_takes_over_a_partition_in_its_body():
    table = splice.OpTable("mine")

    @table.op("Relu")
    def refusing(x):
        raise splice.Unsupported("not today")

    opened = session(BRANCHING, table.spec())
    opened._opened.planner.compiler()._graphs.clear()
    np.testing.assert_allclose(opened.run(None, FEEDS)[0], WANT, rtol=1e-6)
    assert "not today" in opened.explain().to_dict()["warnings"][0]


def test_the_compiler_keeps_no_graph_of_a_plan_that_is_gone():
    opened = session(graph("y = Neg(x)", {"x": X}, dynamic=True), "numpy")
    for rows in range(1, 6):
        opened.resize({"x": (rows, 3)})
    gc.collect()
    assert [request.inputs for request in opened._opened.planner.compiler()._graphs] == [(("x", (5, 3)),)]


def by_hand():
    """y = -(x + w): the sum on a card, and the rest on the host."""
    partitions = [
        PlannedPartition("adder", "card", [], ("x", "w"), ("sum",), frozenset(), frozenset(), (None,)),
        PlannedPartition("negator", "cpu", [], ("sum",), ("y",), frozenset(), frozenset(), (None,)),
    ]
    kernels = [lambda inputs: [[a + b for a, b in zip(*inputs, strict=True)]], lambda inputs: [-inputs[0]]]
    request = PlanRequest((("x", (2,)),), ("y",))
    return Plan(request, ["x"], {"w": np.array([10, 20])}, partitions, kernels, ["y"], {}, {}, {})


def test_a_plan_written_by_hand_runs_without_a_model():
    card = splice.Device("card", np.ndarray.tolist, np.array)
    members = [Member("adder", None, card, None), Member("negator", None, splice.HOST, None)]
    runner = Runner(by_hand(), Services(members, Uploads(), None), pytest.fail)
    assert runner.run({"x": np.array([1, 2])})[0].tolist() == [-11, -22]
    assert runner.between({"x": card}, [card]).run({"x": [3, 4]}) == [[-13, -24]]


def test_wiring_moves_only_what_is_not_where_it_is_needed():
    def actions(*sides):
        return [step.action for step in Wiring(by_hand(), *sides).steps]

    assert actions() == [Move("x", "cpu", "card"), 0, Move("sum", "card", "cpu"), 1]
    assert actions({"x": "card"}, ["card"]) == [0, Move("sum", "card", "cpu"), 1, Move("y", "cpu", "card")]
    assert actions({"x": "other"})[:2] == [Move("x", "other", "cpu"), Move("x", "cpu", "card")]


def test_of_two_devices_with_one_name_a_tensor_passes_through_that_of_its_own_provider():
    used, idle = FakeDevice("card"), FakeDevice("card")
    providers = used.provider(Add=np.add), replace(idle.provider(Mul=np.multiply), name="idle")
    opened = session(graph("y = Add(x, w)", {"x": X}, w=normal(3)), *providers, allow_fallback=False)
    np.testing.assert_array_equal(opened.run(None, {"x": X})[0], X + normal(3))
    assert (used.uploads, used.downloads, idle.uploads, idle.downloads) == (2, 1, 0, 0)
