"""Capacity, queues and transfers."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import splice
from splice.errors import InvalidArgument, PluginError
from splice.prepare import doubts
from support.cards import CHAIN, WEIGHT_BYTES, WEIGHTS, homes, reasons, run_chain, spec
from support.device import FakeDevice
from support.models import alone, graph, model, normal, placement, session


def card(number, weights, uploads=None, **traits):
    def upload(array):
        if uploads is not None and array.shape == (32, 32):
            uploads.append(number)
        return np.array(array)

    device = splice.Device(f"card:{number}", upload, np.array, capacity=int(weights * WEIGHT_BYTES))
    return spec(**traits), {"device": device}


def test_a_model_spills_to_the_next_device_and_then_to_the_host():
    opened = session(CHAIN, card(0, 1.5), card(1, 2), "fused")
    assert run_chain(opened) == ["card", "card", "card@card:1", "card@card:1", "fused"]
    assert reasons(opened)["/tail/0"] == "card:0 is full: it holds 6 KiB of weights"


def test_weights_count_and_are_uploaded_once_however_often_the_session_plans():
    folded = model(
        "(float[n, 32] x) => (float[n, 32] y) { t = Neg(w0)  u = Neg(w1)  a = MatMul(x, t)  y = MatMul(a, u) }",
        **WEIGHTS,
    )
    uploads = []
    opened = session(folded, card(0, 1, uploads, static_shapes=True), card(1, 1, uploads, static_shapes=True))
    for rows in range(1, 12):
        opened.run(["a", "y"] if rows % 2 else None, {"x": normal(rows, 32)})
        assert homes(opened) == ["card", "card@card:1"]
    assert uploads == [0, 1]


def test_a_weight_that_could_never_fit_does_not_end_the_devices_share():
    feeds = {"x": normal(2, 128)}
    data = graph("a = MatMul(x, large) b = MatMul(a, w0) y = MatMul(b, w0)", feeds, large=normal(128, 32), **WEIGHTS)
    assert homes(session(data, card(0, 1), "fused")) == ["fused", "card", "card"]


def test_a_body_shares_the_capacity_with_the_graph_around_it():
    text = """(bool c, float[2, 32] x) => (float[2, 32] y) { a = MatMul(x, w0)  y = If(c) <
        then_branch = t () => (float[2, 32] p) { p = MatMul(a, w0) },
        else_branch = e () => (float[2, 32] q) { q = MatMul(a, w1) }> }"""
    bodies = session(model(text, **WEIGHTS), card(0, 1)).explain().to_dict()["partitions"][1]["nodes"][0]["bodies"]
    assert [bodies[each]["partitions"][0]["provider"] for each in ("then_branch", "else_branch")] == ["card", "numpy"]


def queued(name, log, **more):
    def noting(event):
        return lambda x: log.append(f"{event} {name}") or np.array(x)

    return splice.Device(name, noting("up"), noting("down"), wait=id, **more)


def test_the_host_works_while_the_device_does():
    queue, host_ran = ThreadPoolExecutor(1), threading.Event()

    def negate(x):
        assert host_ran.wait(5), "The host waited for the device before it did its own part."
        return -x.result()

    device = splice.Device(
        "queue", lambda x: queue.submit(np.array, x), lambda f: f.result(), wait=lambda f: f.result()
    )
    background, host = splice.OpTable("background", device=device), splice.OpTable("host")
    background.op("Neg")(lambda x: queue.submit(negate, x))
    host.op("Relu")(lambda x: np.maximum(x, 0))
    host.op("Abs")(lambda x: host_ran.set() or np.abs(x))
    host.op("Add", since=7)(lambda a, b: a + b)
    text = "(float[2] x) => (float[2] y) { r = Relu(x)  b = Abs(x)  a = Neg(r)  y = Add(a, b) }"
    opened = session(model(text), background.spec(), host.spec())
    assert opened.run(None, {"x": np.float32([-1, 2])})[0].tolist() == [1, 0]
    assert [ops for _, ops in placement(opened)] == [["Relu"], ["Neg"], ["Abs"], ["Add"]]


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.sampled_from(["Neg", "Relu", "Add"]), st.integers(0, 99), st.integers(0, 99)),
        min_size=1,
        max_size=12,
    )
)
def test_overlapping_keeps_every_answer(steps):
    x = normal(3)
    values, lines = [x], []
    for op, *picks in steps:
        read = [pick % len(values) for pick in picks[: 1 + (op == "Add")]]
        lines.append(f"v{len(values)} = {op}({', '.join(f'v{i}' for i in read)})")
        values.append(
            {"Neg": np.negative, "Add": np.add, "Relu": lambda v: np.maximum(v, 0)}[op](*(values[i] for i in read))
        )
    data = graph(" ".join(lines), {"v0": x}, " ".join(f"v{i}" for i in range(1, len(values))))
    cards = [(spec(op), {"ops": [op], "device": queued(op, [])}) for op in ("Neg", "Relu")]
    np.testing.assert_array_equal(session(data, *cards).run(None, {"v0": x}), values[1:])


def test_uploads_start_early_and_a_download_is_announced():
    log = []
    device = queued("card", log, prefetch=lambda x: log.append("prefetch"))
    noting = {"after": lambda node, y: log.append(node.op_type) or y}
    text = "(float[2] x, float[2] z) => (float[2] y) { a = Relu(x)  y = Add(a, z) }"
    opened = session(model(text), (spec(), {"ops": ["Add"], "device": device, **noting}), (spec("host"), noting))
    opened.run(None, {"x": normal(2), "z": normal(2)})
    assert log == ["up card", "Relu", "up card", "Add", "prefetch", "down card"]


def test_two_devices_copy_directly_if_the_target_offers_it():
    log = []
    first = queued("a", log)
    second = queued(
        "b", log, copy_from=lambda other: (lambda x: log.append("direct") or x.copy()) if other == first else None
    )
    cards = [(spec(), {"ops": ["Relu"], "device": first}), (spec(), {"ops": ["Neg"], "device": second})]
    opened = session(model("(float[2] x) => (float[2] y) { a = Relu(x)  b = Neg(a)  y = Relu(b) }"), *cards)
    assert opened.run(None, {"x": np.float32([1, -1])})[0].tolist() == [0, 0]
    assert log == ["up a", "direct", "down b", "up a", "down a"]
    assert {"tensor": "a", "source": "a", "target": "b"} in opened.explain().to_dict()["transfers"]


@pytest.mark.parametrize("static", [False, True])
def test_values_and_bindings_find_a_sessions_device_by_name(static):
    fake = FakeDevice("board:3")
    table = splice.OpTable("board", device=fake.device)
    table.op("Neg")(lambda x: type(x)(fake, -fake.unbox(x)))
    opened = session(model("(float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }"), table.spec(static_shapes=static))
    binding = opened.io_binding()
    binding.bind_ortvalue_input("x", splice.OrtValue.ortvalue_from_numpy(np.float32([[1, 2]]), "board", 3))
    binding.bind_output("y", "board", 3)
    opened.run_with_iobinding(binding)
    assert (fake.uploads, fake.downloads) == (1, 0)
    assert binding.get_outputs()[0].numpy().tolist() == [[-1, -2]]
    with pytest.raises(InvalidArgument, match="must have shape"):
        binding.bind_ortvalue_input("x", splice.OrtValue.ortvalue_from_numpy(normal(1, 3), "board", 3))


@pytest.mark.parametrize("refused", [(32, 32), (3, 32)], ids=["a weight", "a feed"])
def test_unsupported_from_an_upload_names_the_provider_and_the_node(refused):
    def upload(array):
        if array.shape == refused:
            raise splice.Unsupported("not that size")
        return array

    with pytest.raises(PluginError, match=r"Provider 'card' raised Unsupported .* node 'first': not that size"):
        run_chain(session(CHAIN, (spec(), {"device": splice.Device("picky", upload, np.array)})))


@pytest.mark.parametrize("wrong, shape", [(lambda y: y[:, :5], "3, 5"), (lambda y: y[:1], "1, 32"), (np.ravel, "96")])
@pytest.mark.parametrize("allow_fallback", [True, False])
def test_a_result_of_the_wrong_shape_names_the_provider_and_the_node(wrong, shape, allow_fallback):
    faulty = spec(), {"after": lambda node, y: wrong(y) if node.name == "/tail/2" else y}
    with pytest.raises(PluginError, match=rf"'card' gave the shape \[{shape}\] .* node '/tail/2' .* has \[3, 32\]"):
        run_chain(session(CHAIN, faulty, allow_fallback=allow_fallback))


def test_the_wrong_shape_of_an_opaque_tensor_is_named_when_it_is_downloaded():
    faulty = FakeDevice("box").provider(Neg=lambda x: -x[:1])
    with pytest.raises(PluginError, match=r"'box' gave the shape \[1\]"):
        session(model("(float[2] x) => (float[2] y) { y = Neg(x) }"), faulty).run(None, {"x": normal(2)})


def test_a_provider_is_not_blamed_for_a_shape_that_the_model_declares_wrongly():
    table = splice.OpTable("own")
    table.op("Twice", domain="test")(lambda x: np.tile(x, 2))
    opened = session(model("(float[2] x) => (float[3] y) { y = test.Twice(x) }"), table.spec())
    assert opened.run(None, {"x": normal(2)})[0].shape == (4,)


def test_a_provider_is_not_blamed_where_inference_is_wrong(monkeypatch):
    monkeypatch.setitem(doubts._RULES, "Slice", lambda node: doubts.Doubt.NONE)
    monkeypatch.setattr("splice.prepare.infer._forget_guesses", lambda *_: None)
    data = model("(float[n] x) => (float[k] y) { y = Slice(x, zero, five) }", zero=[0], five=[5])
    opened = alone(data, "fused", cache_dir="", memory_limit=1 << 30)
    assert opened._opened.engine.plan.partitions[0].shapes["y"] == (5,)
    assert opened.run(None, {"x": normal(3)})[0].shape == (3,)


@pytest.mark.parametrize("static", [False, True])
def test_a_device_may_lay_its_tensors_out_in_its_own_way(static):
    by_columns = splice.Device("columns", lambda array: array.T.copy(), lambda tensor: tensor.T.copy())
    data, x = model("(float[n, 3] x) => (float[n, 3] y) { y = Neg(x) }"), normal(2, 3)
    opened = alone(data, (spec(static_shapes=static), {"device": by_columns}))
    for _ in range(2):
        np.testing.assert_array_equal(opened.run(None, {"x": x})[0], -x)
    faulty = spec(static_shapes=static), {"device": by_columns, "after": lambda node, y: y[:1]}
    with pytest.raises(PluginError, match=r"gave the shape \[2, 1\] .* has \[2, 3\]"):
        alone(data, faulty).run(None, {"x": x})


def test_a_device_is_found_by_name_after_a_later_session_on_it_has_ended():
    first, second = (session(CHAIN, (spec(), {"device": splice.Device("twin", np.array, np.array)})) for _ in range(2))
    del second
    gc.collect()
    value = splice.OrtValue.ortvalue_from_numpy(np.zeros((1, 32), np.float32), "twin")
    assert first.run(None, {"x": value})[0].tolist() == [[0] * 32]
