"""Where the standard is silent or stricter, or users' calls are loose, the answer is onnxruntime's."""

import numpy as np
import onnx
import pytest

import splice
from support.models import PROVIDERS, assert_close, graph, model, normal, oracle, session


def agree(data, feeds, *providers):
    assert_close(session(data, *providers).run(None, feeds), oracle(data, feeds))


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_loop_without_a_condition_ends_when_its_body_says_so(provider):
    body = """step (int64 i, bool going, float before) => (bool again, float after, float each) {
        after = Add(before, before) again = Less(after, limit) each = Identity(after) }"""
    text = f'(float x) => (y, all) {{ y, all = Loop(trips, "", x) <body = {body}> }}'
    data, feeds = model(text, trips=np.int64(50), limit=np.float32(10)), {"x": np.ones((), np.float32)}
    agree(data, feeds, provider)
    assert session(data, provider).run(None, feeds)[1].tolist() == [2, 4, 8, 16]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_floats_as_strings(dtype):
    feeds = {"x": np.array([0, -0.0, 1, -2.5, 0.1, 1e-7, 60000, 1 / 3, np.nan, np.inf, -np.inf], dtype)}
    agree(graph("y = Cast<to = 8>(x)", feeds), feeds)


@pytest.mark.parametrize(("norm", "want"), [("L1", [3 / 7, 4 / 7]), ("L2", [0.6, 0.8])])
def test_normalizer_at_the_ends_of_the_range(norm, want):
    feeds = {"x": np.float32([[3e-30, 4e-30], [3e30, 4e30], [2.4e38, 3.2e38]])}
    data = graph(f'y = ai.onnx.ml.Normalizer<norm = "{norm}">(x)', feeds)
    assert_close(session(data).run(None, feeds), [np.float32([want] * 3)])


@pytest.mark.parametrize("provider", PROVIDERS)
def test_com_microsoft_needs_no_import(provider):
    feeds = {"x": normal(2, 3)}
    proto = onnx.ModelProto.FromString(graph("y = com.microsoft.Gelu(x)", feeds))
    del proto.opset_import[1:]
    agree(proto.SerializeToString(), feeds, provider)


def test_gaps_in_a_column_of_strings_are_spelled_out():
    data = model("(string[N] x) => (y) { y = Identity(x) }")
    opened = session(data)
    for values in (["a", "b", "c", "d"], ["a", float("nan"), None, 3]):  # The second has a shape that was seen before.
        feeds = {"x": np.array(values, object)}
        assert_close(opened.run(None, feeds), oracle(data, feeds))


def test_a_scalar_input_takes_one_element():
    opened = session(model("(float[2] x, float k) => (y) { y = Mul(x, k) }"))
    for k in (np.float32([3]), np.array(3, np.float32), np.float32([3])):
        assert_close(opened.run(None, {"x": np.float32([1, 2]), "k": k}), [np.float32([3, 6])])


def test_an_empty_string_names_all_outputs():
    feeds = {"x": normal(3)}
    assert_close(session(graph("y = Neg(x) z = Abs(x)", feeds, "y z")).run("", feeds), [-feeds["x"], abs(feeds["x"])])


def test_a_bare_dlpack_capsule_is_shared():
    x = normal(2, 3)
    value = splice.OrtValue.from_dlpack(x.__dlpack__())
    x += 1
    assert_close([value.numpy()], [x])
