"""Each kind of bad model has a message of its own."""

import gzip
import io
import json
import pickle
import tarfile
import zipfile

import numpy as np
import onnx
import onnx.parser
import pytest
import torch

from splice import errors
from support.models import PROVIDERS, graph, ints, leaving, normal, session

FEEDS = {"x": normal(1, 4, 6, 6)}
MODEL = graph("y = Mul(x, w)", FEEDS, w=normal(4, 6, 6))


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zipped(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model.onnx", MODEL)


def safetensors(size):
    return size.to_bytes(8, "little") + json.dumps({"w": {}}).encode().ljust(size)


def without_opsets():
    (proto := onnx.ModelProto.FromString(MODEL)).ClearField("opset_import")
    return proto.SerializeToString()


FILES = {
    "is empty": b"",
    "cut short: it is truncated after 100 bytes": MODEL[:100],
    "names no opset": without_opsets(),
    "holds no graph": onnx.numpy_helper.from_array(normal(3)).SerializeToString(),
    "is damaged": MODEL.replace(b"Mul", b"M\xffl"),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "HTML": b"\xef\xbb\xbf\r\n<!DOCTYPE html>",
    "JSON": b'{"error": "Entry not found"}',
    "is a torch checkpoint": written(lambda file: torch.save({"w": torch.ones(2)}, file)),
    "a torch checkpoint, not": written(lambda file: torch.save({}, file, _use_new_zipfile_serialization=False)),
    "pickle": pickle.dumps({"w": 1}),
    "safetensors": safetensors(16),
    "a safetensors": safetensors(264),  # Its first byte is a model's.
    "zip archive": written(zipped),
    "gzip archive": gzip.compress(MODEL),
    "tar archive": tarfile.TarInfo("model.onnx").tobuf() + MODEL,
    "numpy array": written(lambda file: np.save(file, normal(3))),
    "unfinished download": bytes(1000),
    "ONNX as text": onnx.printer.to_text(onnx.ModelProto.FromString(MODEL)).encode(),
    "is not an ONNX model": b"Hello, world",
}


@pytest.mark.parametrize("message", FILES)
def test_a_file_that_is_no_model_is_named_for_what_it_is(tmp_path, message):
    (path := tmp_path / "m.onnx").write_bytes(FILES[message])
    for given in (path, FILES[message]):
        with pytest.raises(errors.InvalidModel, match=message):
            session(given)


def test_a_model_cut_at_any_byte_is_refused():
    for size in range(1, MODEL.index(b"\x42\x04\x0a\x00")):  # Up to its first opset.
        with pytest.raises(errors.InvalidModel, match="cut short"):
            session(MODEL[:size])


@pytest.mark.parametrize(
    ("body", "weights", "message"),
    [
        ("Conv(x, w)", [(2, 4)], r"weights of shape \[2, 4\], and needs three axes"),
        ("Conv<kernel_shape = [2, 2]>(x, w)", [(2, 4, 3, 3)], r"and kernel_shape \[2, 2\]"),
        ("Conv<group = 2>(x, w)", [(3, 2, 1, 1)], "group 2 does not divide"),
        ("Conv(x, w, b)", [(2, 4, 1, 1), (3,)], r"a bias of shape \[3\]"),
        ("ConvTranspose<strides = [0, 1]>(x, w)", [(4, 2, 1, 1)], r"strides \[0, 1\]"),
        ("MaxPool<kernel_shape = [2, 2], pads = [1]>(x)", [], r"pads \[1\]"),
        ("BatchNormalization(x, w, w, w, b)", [(4,), (5,)], "must be equal"),
        ("GRU<hidden_size = 2>(x, w, b)", [(1, 6, 6), (1, 6, 3)], r"R of shape \[1, 6, 3\]"),
        ("Gemm(x, w)", [(6,)], "takes matrices"),
        ("Transpose<perm = [0, 1, 1, 2]>(x)", [], "each axis once"),
        ("Cast<to = 99>(x)", [], "casts to 99"),
        ("Reshape(x, w)", [(1,)], "takes integers as its input 'shape', and gets floats"),
        ("BitwiseNot(x)", [], "takes integers"),
        ("Gelu(x, x)", [], "has 2 inputs"),  # Newer than the opset.
        ("com.microsoft.BiasGelu(x)", [], "lacks its input 1"),
        ("com.microsoft.MultiHeadAttention(x)", [], "positive attribute 'num_heads'"),
        ("com.microsoft.MatMulNBits<K = 16, N = 2, block_size = 16>(x, w, b)", [(2, 9), (2,)], "need 16 values"),
    ],
)
def test_weights_and_attributes_that_contradict_their_operator(body, weights, message):
    with pytest.raises(errors.InvalidModel, match=message):
        session(graph(f"y = {body}", FEEDS, **{name: normal(*s) for name, s in zip("wb", weights, strict=False)}))


def test_a_dangling_input_in_a_subgraph():
    body = "y = If(c)<then_branch = a () => (p) { p = Neg(ghost) }, else_branch = b () => (q) { q = Neg(x) }>"
    with pytest.raises(errors.InvalidModel, match="uses 'ghost', which nothing defines"):
        session(graph(body, FEEDS, c=np.array(True)))


@pytest.mark.parametrize("place", ["node", "function", "default"])
def test_external_data_in_an_attribute_stays_within_the_folder_too(tmp_path, place):
    proto = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18, "own": 1]>
        g () => (y) { a = Constant<value = float[1] {0}>() b = own.F() y = Add(a, b) }
        <domain: "own", opset_import: ["": 18]> F <t: tensor = float[1] {0}> () => (z) {
            c = Constant<value = float[1] {0}>() d = Constant<value: tensor = @t>() z = Add(c, d) }""")
    function = proto.functions[0]
    holders = {"node": proto.graph.node[0].attribute, "function": function.node[0].attribute}
    tensor = holders.get(place, function.attribute_proto)[0].t
    tensor.ClearField("float_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    location = tensor.external_data.add(key="location", value="data")
    (folder := tmp_path / "model").mkdir()
    for each in (folder, tmp_path):
        np.float32([7]).tofile(each / "data")
    (path := folder / "m.onnx").write_bytes(proto.SerializeToString())
    assert session(path).run(None, {})[0].tolist() == [7]
    location.value = str(tmp_path / "data")
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(errors.InvalidModel, match="outside the model's folder"):
        session(path)
    with pytest.raises(errors.InvalidArgument, match="Pass the model's path"):
        session(proto.SerializeToString())


def test_a_model_over_2_gb(tmp_path):
    rows, proto = 2**19 + 10, onnx.ModelProto.FromString(graph("y = Gather(w, i)", {"i": ints(0, -1)}))
    tensor = proto.graph.initializer.add(name="w", data_type=1, dims=[rows, 1024], data_location=1)
    tensor.external_data.add(key="location", value="data")
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    with open(tmp_path / "data", "wb") as file:  # The rest is a hole, which takes no disk space.
        file.seek((rows - 1) * 4096)
        file.write(normal(1024).tobytes())
    with session(tmp_path / "m.onnx") as opened:
        np.testing.assert_array_equal(opened.run(None, {"i": ints(0, -1)})[0], [np.zeros(1024), normal(1024)])


Q = normal(1, 2, 4, 8)
DECLINED = {"fused": ["Mod"]}


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize(
    ("body", "good", "bad"),
    [
        ("Div(a, b)", [ints(6, 8), ints(2, 4)], [ints(6, 8), ints(2, 0)]),
        ("Mod(a, b)", [ints(6, 8), ints(4, 5)], [ints(6, 8), ints(2, 0)]),
        ("Gather(a, b)", [normal(3), ints(-3)], [normal(3), ints(3)]),
        ("GatherElements(a, b)", [normal(3), ints(2)], [normal(3), ints(2**40)]),
        ("ScatterND(a, b, c)", [normal(3), ints(1)[None], normal(1)], [normal(3), ints(-4)[None], normal(1)]),
        ("ScatterElements(a, b, c)", [normal(3), ints(1), normal(1)], [normal(3), ints(1), normal(2)]),
        ("MatMul(a, b)", [normal(2, 3), normal(3, 2)], [normal(2, 3), normal(2, 2)]),
        ("Concat<axis = 0>(a, b)", [normal(2, 3), normal(1, 3)], [normal(2, 3), normal(1, 4)]),
        ("Attention(a, b, c)", [Q, Q, Q], [Q, Q, Q[:, :, :2]]),
        ("InstanceNormalization(a, b, b)", [Q, normal(2)], [Q, normal(3)]),
    ],
)
def test_feeds_that_a_node_cannot_take_leave_the_session_usable(provider, body, good, bad):
    good, bad = (dict(zip("abc", each, strict=False)) for each in (good, bad))
    declined = [op for op in DECLINED.get(provider, ()) if body.startswith(f"{op}(")]
    opened = leaving(declined, graph(f"y = {body}", good, opset=23, dynamic=True), provider)
    before = opened.run(None, good)
    with pytest.raises(errors.InvalidArgument, match="Cannot run node"):
        opened.run(None, bad)
    np.testing.assert_equal(opened.run(None, good), before)


def test_a_file_that_onnxruntime_laid_out_for_one_cpu_says_which_to_use():
    body = "a = com.microsoft.nchwc.ReorderInput(x) b = com.microsoft.nchwc.Conv(a, w) y = test.Own(b)"
    proto = onnx.ModelProto.FromString(graph(body, FEEDS, w=normal(8, 8, 1, 1)))
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft.nchwc", 1))
    with pytest.raises(errors.UnsupportedOperator) as raised:
        session(proto.SerializeToString(), "numpy")
    _, own, laid_out, _ = str(raised.value).splitlines()
    assert "Own (test" in own
    assert "Use the original .onnx file" in laid_out
    assert "ORT_ENABLE_EXTENDED" in laid_out
