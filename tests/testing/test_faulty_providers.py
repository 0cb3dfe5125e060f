"""Each provider here has one fault, and the kit must name it."""

import os
import re
import signal
import time
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

import splice
from splice.testing import conform
from splice.testing.case import load_cases

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def table(op_type, function, since=7, dtype=ir.DataType.FLOAT, reentrant=False, device=splice.HOST):
    made = splice.OpTable("faulty", device=device)
    made.op(op_type, since=since, check=lambda node, ctx: node.inputs[0].dtype != dtype and "another type")(function)
    return made.spec(reentrant=reentrant)


def relu(x):
    return np.maximum(x, 0)


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis, keepdims=True)


def add_by_repeating(a, b):
    shape = np.broadcast_shapes(a.shape, b.shape)
    return np.resize(a, shape) + np.resize(b, shape)


def relu_without_tail(x):
    y = np.array(relu(x), order="C")
    if x.size > 4096:
        y.reshape(-1)[x.size // 16 * 16 :] = 0
    return y


def relu_in_place(x):
    return np.maximum(x, 0, out=x).copy()


def relu_reusing():
    buffers = {}
    return lambda x: np.maximum(x, 0, out=buffers.setdefault(x.shape, np.empty_like(x)))


def relu_through_shared_scratch():
    scratch = {}

    def run(x):
        scratch["x"] = x.copy()
        time.sleep(0.001)
        return relu(scratch["x"])

    return run


def relu_of_something(x):
    x.max()  # It raises if x is empty.
    return relu(x)


def relu_of_raw_memory(x):
    return relu(x.ravel("K").reshape(x.shape))


def wrapped(spec, **methods):
    inner = spec.create()
    made = {name: lambda _, *given, f=f: f(inner, *given) for name, f in methods.items()}
    plain = {name: staticmethod(getattr(inner, name)) for name in ("claim", "compile")}
    return replace(spec, create=type("Wrapped", (), plain | made))


def compile_and_edit(inner, partition, ctx):
    kernel = inner.compile(partition, ctx)
    partition.nodes[0].attributes.add(ir.AttrInt64("done", 1))
    return kernel


def compile_to_remember(inner, partition, ctx):
    kernel, first = inner.compile(partition, ctx), []

    def run(inputs):
        if not first:
            first.append(inputs[0].copy())
        return kernel(first)

    return run


def compile_hiding_inner_values(inner, partition, ctx):
    kernel = inner.compile(partition, ctx)
    return lambda inputs: kernel(inputs)[-1:] * len(partition.outputs)


def both():
    made = splice.OpTable("faulty")
    made.op("Relu", since=14)(relu)
    made.op("Add", since=14)(lambda a, b: a + b)
    return made.spec()


ROUNDING = splice.Device("rounding", lambda x: np.where(np.abs(x) == np.inf, 3e38, x).astype(x.dtype), np.array)
RELU = table("Relu", relu)

FAULTS = {
    "broadcasts": ("Add", table("Add", add_by_repeating), "wrong value", "b(road)?cast"),
    "a negative axis": (
        "Softmax",
        table("Softmax", lambda x, *, axis: softmax(x, max(axis, -1)), 13),
        "wrong value",
        "negative axis",
    ),
    "a ragged tail": ("Relu", table("Relu", relu_without_tail), "wrong value", "large ragged"),
    "NaN": ("Relu", table("Relu", lambda x: np.where(x > 0, x, 0)), "wrong value", "NaN"),
    "an old opset": (
        "Softmax",
        table("Softmax", lambda x, *, axis: softmax(x, axis), 1),
        "wrong value",
        "opset (1|11) ",
    ),
    "dtype": ("Relu", table("Relu", lambda x: relu(x).astype(np.float64)), "wrong type", ""),
    "precision": (
        "Exp",
        table("Exp", lambda x: np.exp(x.astype("f4")).astype("f8"), dtype=ir.DataType.DOUBLE),
        "wrong value",
        "double",
    ),
    "integers in floats": (
        "Add",
        table("Add", lambda a, b: (a + b.astype("f8")).astype("i8"), dtype=ir.DataType.INT64),
        "wrong value",
        "extreme",
    ),
    "0-d": ("Relu", table("Relu", lambda x: relu(np.atleast_1d(x))), "wrong shape", "0-d"),
    "empty": ("Relu", table("Relu", relu_of_something), "error", "empty"),
    "strides": ("Relu", table("Relu", relu_of_raw_memory), "strided input", ""),
    "its input": ("Relu", table("Relu", relu_in_place), "changed input", ""),
    "a reused buffer": ("Relu", table("Relu", relu_reusing()), "reused output", ""),
    "the graph": ("Relu", wrapped(RELU, compile=compile_and_edit), "changed graph", ""),
    "state": ("Relu", wrapped(RELU, compile=compile_to_remember), "kept state", ""),
    "threads": ("Relu", table("Relu", relu_through_shared_scratch(), reentrant=True), "unsafe in threads", ""),
    "a crash": ("Relu", table("Relu", lambda x: os.kill(os.getpid(), signal.SIGSEGV)), "crash", ""),
    "an exit": ("Relu", table("Relu", lambda x: os._exit(0)), "crash", ""),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_kit_names_the_fault(fault):
    operator, spec, kind, where = FAULTS[fault]
    report = conform(spec, operators=[operator])  # In forked workers, so a provider's state stays there.
    assert {failure.kind for failure in report.failures} == {kind}
    assert all(re.search(where, failure.case) for failure in report.failures), report


def test_a_hang_is_a_failure_and_the_rest_of_the_operator_is_skipped():
    report = conform(table("Relu", lambda x: time.sleep(600)), operators=["Relu"], timeout=1)
    assert {failure.kind for failure in report.failures} == {"hang"}
    assert report.to_dict()["operators"]["Relu"]["skipped"]


def test_a_fault_of_exposed_inner_values_shows_only_in_graphs():
    report = conform(wrapped(both(), compile=compile_hiding_inner_values), operators=["Relu", "Add", "(graphs)"])
    assert {failure.operator for failure in report.failures} == {"(graphs)"}
    assert "sum and activation, a exposed" in [failure.case for failure in report.failures]


def test_a_device_that_changes_values_fails_its_round_trip():
    report = conform(table("Identity", lambda x: x, device=ROUNDING), operators=["Identity", "(device)"])
    assert [each.case for each in report.failures if each.kind == "device"] == ["round trip of float32, special values"]


def test_declining_is_no_failure_but_claiming_nothing_is():
    report = conform(RELU, operators=["Relu", "Abs"])
    assert report.passed and report.to_dict()["operators"]["Abs"]["declined"]
    assert report.to_dict()["operators"]["Relu"]["types"] == ["float32"]
    assert [failure.kind for failure in conform(RELU, operators=["Abs"]).failures] == ["nothing claimed"]


def test_a_saved_failure_is_a_case_that_fails_again(tmp_path):
    spec = FAULTS["NaN"][1]
    first = conform(spec, operators=["Relu"], failures=tmp_path)
    saved = load_cases(tmp_path)
    assert len(saved) == len(first.failures)
    assert np.isnan(saved[0].feeds[0]["x0"]).any() and np.isnan(saved[0].expected[0][0]).any()
    assert len(conform(spec, operators=["Relu"], cases=tmp_path).failures) == 2 * len(saved)
    assert conform(RELU, operators=["Relu"], cases=tmp_path).passed


def test_an_unknown_provider_or_operator_is_an_error():
    with pytest.raises(splice.errors.UnknownProvider, match="Did you mean 'numpy'"):
        conform("nunpy")
    with pytest.raises(splice.errors.InvalidArgument, match="Did you mean 'Relu'"):
        conform(RELU, operators=["relu"])
