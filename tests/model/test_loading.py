import numpy as np
import onnx
import pytest

import splice
from splice import errors
from support.models import Level, assert_close, graph, ints, model, normal, placement, session

FEEDS = {"x": normal(2, 40)}
W = normal(40, 30)
MODEL = graph("y = MatMul(x, w)", FEEDS, w=W)


@pytest.fixture
def external(tmp_path):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model/net.onnx"
    onnx.save(onnx.ModelProto.FromString(MODEL), path, save_as_external_data=True, location="net.data")
    return path


def assert_runs(source):
    assert_close(splice.InferenceSession(source).run(None, FEEDS), [FEEDS["x"] @ W])


def test_external_data_loads_however_the_model_is_named(external, monkeypatch):
    assert_runs(external)
    monkeypatch.chdir(external.parent)
    assert_runs("net.onnx")


def test_the_links_of_a_hugging_face_cache_are_followed(external, tmp_path):
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(list(external.parent.iterdir())):
        file.symlink_to(file.rename(tmp_path / f"blobs/{number}"))
    assert_runs(external)


@pytest.mark.parametrize("model_in", ["snapshot", "own", "shared"])
@pytest.mark.parametrize("data_in", ["snapshot", "own", "shared", "other"])
def test_a_hugging_face_cache_may_keep_each_file_in_any_of_its_stores(external, tmp_path, model_in, data_in):
    repository = tmp_path / "hub/models--some--net"
    stores = {
        "snapshot": repository / "snapshots/1234/onnx",
        "own": repository / "blobs",
        "shared": tmp_path / "hub/blobs/ab",
        "other": tmp_path / "hub/models--other--net/blobs",
    }
    for store in stores.values():
        store.mkdir(parents=True)
    for name, store in ((external.name, model_in), ("net.data", data_in)):
        moved = (external.parent / name).rename(stores[store] / name)
        if store != "snapshot":
            (stores["snapshot"] / name).symlink_to(moved)
    if data_in == "other":
        with pytest.raises(errors.InvalidModel, match="outside the model's folder"):
            splice.InferenceSession(stores["snapshot"] / external.name)
    else:
        assert_runs(stores["snapshot"] / external.name)


def test_a_length_of_zero_is_no_length(external):
    proto = onnx.load(external, load_external_data=False)
    (length,) = [entry for entry in proto.graph.initializer[0].external_data if entry.key == "length"]
    length.value = "0"
    external.write_bytes(proto.SerializeToString())
    assert_runs(external)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_models_folder_is_refused(external, tmp_path, way):
    outside = (external.parent / "net.data").rename(tmp_path / "net.data")
    (external.parent / "link").symlink_to(outside)
    proto = onnx.load(external, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = {"relative": "../net.data", "absolute": str(outside)}.get(
        way, way
    )
    external.write_bytes(proto.SerializeToString())
    with pytest.raises(errors.InvalidModel, match="outside the model's folder"):
        splice.InferenceSession(external)


def test_external_data_that_is_short_missing_or_out_of_reach(external):
    with pytest.raises(errors.InvalidArgument, match="Pass the model's path"):
        splice.InferenceSession(external.read_bytes())
    (external.parent / "net.data").write_bytes(b"short")
    with pytest.raises(errors.InvalidModel, match=r"net\.data is cut short"):
        splice.InferenceSession(external)
    (external.parent / "net.data").unlink()
    with pytest.raises(errors.NoSuchFile, match=r"net\.data does not exist"):
        splice.InferenceSession(external)


def test_a_path_that_is_no_file(tmp_path):
    with pytest.raises(errors.NoSuchFile, match=r"absent\.onnx does not exist"):
        splice.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(errors.InvalidModel, match="is a folder"):
        splice.InferenceSession(tmp_path)


def short_weights():
    proto = onnx.ModelProto.FromString(MODEL)
    proto.graph.initializer[0].raw_data = b"1234"
    return proto.SerializeToString()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (short_weights(), "tensor 'w' does not match"),
        (graph("a = Add(x, y) y = Relu(a)", FEEDS), "cycle"),
        (graph("y = Add(x, ghost)", FEEDS), "'ghost'"),
        (graph("y = Relu(x) y = Neg(x)", FEEDS), "'y' is defined twice"),
        (graph("y = Relu(x, x)", FEEDS), "has 2 inputs"),
        (graph("y, z = Split<num_outputs = 1000000000000>(x)", FEEDS), "num_outputs is"),
        (graph("y = MaxPool(x)", FEEDS), "lacks its attribute 'kernel_shape'"),
        (graph("y = Softmax<axis = 1.5>(x)", FEEDS), "'axis' that is not of type INT"),
        (graph("y = Add(x, n)", FEEDS, n=ints(1)), "mixes inputs of types float and int64"),
        (graph("y = Relu(x)", FEEDS, opset=999), "opset 999"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_model_names_the_cause(data, message):
    with pytest.raises(errors.InvalidModel, match=message):
        splice.InferenceSession(data)


def test_all_unsupported_operators_are_listed_at_once():
    with pytest.raises(errors.UnsupportedOperator) as caught:
        splice.InferenceSession(graph("[first] a = test.Foo(x) b = Relu(a) y = test.Bar(b)", FEEDS))
    for part in ("Foo (test, opset 1) at node 'first'", "Bar (test, opset 1)", "append_provider"):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("level", "ops"), [(Level.ORT_ENABLE_BASIC, ["Add"]), (Level.ORT_DISABLE_ALL, ["Shape", "Cast", "Neg", "Add"])]
)
def test_constants_are_folded_and_dead_nodes_dropped(level, ops):
    body = "s = Shape(x) f = Cast<to = 1>(s) n = Neg(f) y = Add(x, n) dead = test.Unknown(x)"
    feeds = {"x": np.zeros((3, 2), np.float32)}
    opened = session(graph(body, feeds), graph_optimization_level=level)
    assert placement(opened) == [("fused", ops)]
    assert opened.run(None, feeds)[0].tolist() == [[-3, -2]] * 3


def test_folding_never_makes_a_huge_constant():
    data = graph("c = ConstantOfShape(shape) y = ReduceSum(c)", {}, shape=ints(2**20, 2**20))
    assert placement(session(data, "numpy")) == [("numpy", ["ConstantOfShape", "ReduceSum"])]


def test_a_slice_of_an_open_axis_has_an_open_size():
    opened = session(graph("y = Slice(x, start, end)", FEEDS, dynamic=True, start=ints(1), end=ints(99)))
    assert opened.get_outputs()[0].shape == [None, None]


def test_a_sloppy_model_runs_and_explain_shows_the_warnings():
    opened = session(model("(float[2, 2] x) => (float[7, 2] y) { y = Relu(a) a = Neg(x) }"))
    assert opened.run(None, {"x": -np.ones((2, 2), np.float32)})[0].tolist() == [[1, 1], [1, 1]]
    order, shape = opened.explain().to_dict()["warnings"]
    assert "topological order" in order
    assert "'y' is declared as [7, 2]" in shape
    assert shape in str(opened.explain())
