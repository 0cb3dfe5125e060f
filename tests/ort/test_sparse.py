"""Sparse tensors as feeds and results, and the one operator that takes them."""

import itertools
import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import splice
from splice.errors import InvalidArgument, InvalidModel, NodeFailure, OutOfMemory
from support.both import native, on_both
from support.models import alone, assert_close, ints, normal, session

FLOAT = onnx.TensorProto.FLOAT
VALUES, B = np.float32([1, 2]), normal(3, 2)


def built(nodes, inputs, outputs, **parts):
    imports = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "g", inputs, outputs, **parts)
    return helper.make_model(graph, opset_imports=imports, ir_version=9).SerializeToString()


def sparse(name, shape=(2, 3), kind=FLOAT):
    return helper.make_sparse_tensor_value_info(name, kind, shape)


def dense(name, shape=None, kind=FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


def product(kind=FLOAT, shape=("m", "k"), **attributes):
    node = helper.make_node("SparseToDenseMatMul", ["a", "b"], ["p"], domain="com.microsoft", **attributes)
    nodes = [node, helper.make_node("Abs", ["p"], ["y"])]
    inputs = [sparse("a", shape, kind), dense("b", ["r", "c"], kind)]
    return built(nodes, inputs, [dense("y", None, kind), dense("p", None, kind)])


def coo(ort, indices=((0, 1), (1, 2)), values=VALUES, shape=(2, 3)):
    return ort.SparseTensor.sparse_coo_from_numpy(shape, values, np.int64(indices), ort.OrtDevice.make("cpu", 0))


def csr(ort, inner=(1, 2), outer=(0, 1, 2), values=VALUES, shape=(2, 3)):
    return ort.SparseTensor.sparse_csr_from_numpy(
        shape, values, ints(*inner), ints(*outer), ort.OrtDevice.make("cpu", 0)
    )


def blocks(ort, count=2):
    values, device = normal(1, 1, count), ort.OrtDevice.make("cpu", 0)._get_c_device()
    made = native(ort).SparseTensor.blocksparse_from_numpy([2, 3], values, np.int32([[0, 1], [1, 2]]), device)
    return ort.SparseTensor(made)


def held(ort, tensor):
    return ort.OrtValue.ort_value_from_sparse_tensor(tensor)


def facts(tensor):
    values = tensor.values()
    kind = tensor.format().name, tensor.data_type(), tensor.device_name(), tensor.dense_shape()
    return kind, values.tolist(), values.dtype.name, values.dtype.kind == "O" or values.flags.writeable


@on_both
@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]], [0, 1, 1, 2]])
@pytest.mark.parametrize("values", [VALUES, np.float64([1, 2]), np.int8([1, 2]), np.array(["a", "bc"])], ids=str)
def test_coordinates(ort, indices, values):
    tensor = coo(ort, indices, values)
    found = tensor.as_coo_view().indices()
    return facts(tensor), found.tolist(), found.flags.writeable


@on_both
def test_rows_and_blocks(ort):
    tensor, tiled = csr(ort), blocks(ort)
    view = tensor.as_csrc_view()
    return facts(tensor), view.inner().tolist(), view.outer().tolist(), view.outer().flags.writeable, facts(tiled)


def test_the_indices_of_blocks_come_back():
    assert blocks(splice).as_blocksparse_view().indices().tolist() == [[0, 1], [1, 2]]  # onnxruntime raises here.


@on_both
def test_a_value_holds_a_sparse_tensor(ort):
    tensor = coo(ort)
    value = held(ort, tensor)
    kinds = value.is_tensor(), value.is_sparse_tensor(), value.is_tensor_sequence(), value.has_value()
    shared = np.shares_memory(value.as_sparse_tensor().values(), VALUES)
    return kinds, value.shape(), value.data_type(), value.element_type(), value.device_name(), shared


@pytest.mark.parametrize("ort", [onnxruntime, splice])
@pytest.mark.parametrize(
    "program",
    [
        lambda ort: coo(ort, [1, 2, 3]),
        lambda ort: coo(ort, values=VALUES[None]),
        lambda ort: csr(ort, outer=[0, 2]),
        lambda ort: csr(ort, inner=[1]),
        lambda ort: csr(ort, shape=[2, 3, 4]),
        lambda ort: blocks(ort, 3),
        lambda ort: coo(ort).as_csrc_view(),
        lambda ort: csr(ort).as_coo_view(),
        lambda ort: coo(ort).to_cuda(ort.OrtDevice.make("cuda", 0)),
        lambda ort: ort.SparseTensor.sparse_coo_from_numpy([9], VALUES, ints(1, 2), ort.OrtDevice.make("cuda", 0)),
        lambda ort: held(ort, coo(ort)).numpy(),
        lambda ort: held(ort, coo(ort)).data_ptr(),
        lambda ort: held(ort, coo(ort)).tensor_size_in_bytes(),
        lambda ort: ort.OrtValue.ortvalue_from_numpy(VALUES).as_sparse_tensor(),
    ],
)
def test_a_wrong_call_is_a_runtime_error(ort, program):
    with pytest.raises(RuntimeError) as caught:
        program(ort)
    assert ort is onnxruntime or isinstance(caught.value, splice.errors.SpliceError)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64, np.uint32, np.uint64])
def test_the_product_is_onnxruntimes(dtype):
    generator, kind = np.random.default_rng(0), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    rows, columns = np.nonzero(generator.random((7, 5)) < 0.3)
    values = generator.integers(1, 1000, len(rows)).astype(dtype)
    starts, shuffled = np.searchsorted(rows, range(8)), generator.permutation(np.stack([rows, columns], 1))
    for trans_a, trans_b in itertools.product((0, 1), repeat=2):
        data = product(kind, transA=trans_a, transB=trans_b, alpha=0.5 if dtype == np.float32 else 1.0)
        b = generator.integers(0, 1000, (7 if trans_a else 5, 4)).astype(dtype)
        b = b.T.copy() if trans_b else b
        sessions = {onnxruntime: onnxruntime.InferenceSession(data), splice: alone(data, "numpy")}
        for make in (
            lambda ort: coo(ort, shuffled, values, (7, 5)),
            lambda ort: csr(ort, columns, starts, values, (7, 5)),
        ):
            want, got = (opened.run(None, {"a": held(ort, make(ort)), "b": b}) for ort, opened in sessions.items())
            assert_close(got, want, 0)


@on_both
@pytest.mark.parametrize(
    "make",
    [
        lambda ort: coo(ort, [[0, 1], [0, 1]]),
        lambda ort: coo(ort, [], VALUES[:0]),
        csr,
    ],
    ids=["twice", "empty", "rows"],
)
def test_only_the_stored_values_count_in_every_kind_of_run(ort, make):
    opened, tensor = ort.InferenceSession(product(shape=["m", 3])), make(ort)
    b = ort.OrtValue.ortvalue_from_numpy(np.float32([[np.nan, np.inf], [1, -2], [3, 4]]))
    feeds, binding = {"a": held(ort, tensor), "b": b}, opened.io_binding()
    for name, value in feeds.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y")
    opened.run_with_iobinding(binding)
    ports = [(port.type, port.shape) for port in opened.get_inputs() + opened.get_outputs()[1:]]
    results = [each.numpy().copy() for each in opened.run_with_ort_values(None, feeds)]
    return ports, opened.run(None, feeds), results, binding.copy_outputs_to_cpu()


def test_a_large_product_with_flat_positions_is_that_of_the_dense_matrix(tmp_path):
    matrix, b = normal(40, 90) * (normal(40, 90, seed=1) > 0), normal(90, 400)
    tensor = coo(splice, np.flatnonzero(matrix), matrix[matrix != 0], matrix.shape)
    options = {"memory_limit": 1 << 24, "enable_profiling": True, "profile_file_prefix": tmp_path / "trace"}
    opened = pickle.loads(pickle.dumps(session(product(), **options)))
    assert_close(opened.run(["p"], {"a": pickle.loads(pickle.dumps(tensor)), "b": b}), [matrix @ b])
    with pytest.raises(OutOfMemory):
        opened.run(None, {"a": coo(splice, shape=(1 << 40, 3)), "b": B})


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_alpha_scales_every_type_exactly(dtype):
    values, data = np.array([2**53 + 2, 1], dtype), product(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), alpha=3.0)
    (p,) = alone(data, "numpy").run(["p"], {"a": coo(splice, values=values), "b": np.ones((3, 1), dtype)})
    assert_close([p], [3 * values[:, None]], 0)


@pytest.mark.parametrize(
    ("feed", "error", "message"),
    [
        (np.zeros((2, 3), np.float32), InvalidArgument, "is a sparse_tensor.float., but got ndarray"),
        (coo(splice, values=ints(1, 2)), InvalidArgument, "must be a sparse_tensor.float."),
        (coo(splice, shape=(3, 3)), InvalidArgument, r"must have shape .*Feed that shape\.$"),
        (coo(splice, shape=(2, 4)), NodeFailure, "4 columns, and the dense one 3 rows"),
        (coo(splice, [[0, 1], [1, 3]]), NodeFailure, r"a value at \(1, 3\)"),
        (coo(splice, [0, -1]), NodeFailure, r"a value at \(-1, 2\)"),
        (csr(splice, outer=[0, 3, 2]), NodeFailure, "must rise from 0 to 2"),
        (blocks(splice), NodeFailure, "not blocks"),
    ],
)
def test_a_wrong_feed_is_named(feed, error, message):
    with pytest.raises(error, match=message):
        alone(product(shape=[2, "k"]), "numpy").run(None, {"a": feed, "b": B})


def test_a_dense_input_and_a_dense_operator_take_no_sparse_tensor():
    relu = [helper.make_node("Relu", ["x"], ["y"])]
    with pytest.raises(InvalidArgument, match="array of float32, but got SparseTensor"):
        alone(built(relu, [dense("x", [2, 3])], [dense("y")]), "numpy").run(None, {"x": held(splice, coo(splice))})
    with pytest.raises(InvalidModel, match="takes no sparse tensor, and gets 'x'"):
        session(built(relu, [sparse("x")], [dense("y")]))


STORED = helper.make_sparse_tensor(
    helper.make_tensor("w", FLOAT, [3], [4, 0, 5]),
    onnx.numpy_helper.from_array(np.int64([[0, 1], [0, 2], [1, 2]])),
    [2, 3],
)


@on_both
@pytest.mark.parametrize("source", ["initializer", "constant", "feed"])
def test_a_sparse_output(ort, source):
    nodes = [helper.make_node("Constant", [], ["w"], sparse_value=STORED)] if source == "constant" else []
    inputs, stored = [sparse("w")] if source == "feed" else [], [STORED] if source == "initializer" else []
    opened, tensor = ort.InferenceSession(built(nodes, inputs, [sparse("w")], sparse_initializer=stored)), coo(ort)
    feeds = {each.name: held(ort, tensor) for each in inputs}
    (result,), (value,) = opened.run(None, feeds), opened.run_with_ort_values(["w"], feeds)
    assert ort is onnxruntime or not np.shares_memory(result.values(), VALUES)
    indices = result.get_coo_data().indices().tolist()
    return result.format.name, result.values().tolist(), indices, facts(value.as_sparse_tensor()), value.data_type()


def test_a_body_captures_a_sparse_input():
    node = helper.make_node("SparseToDenseMatMul", ["a", "b"], ["p"], domain="com.microsoft")
    body = helper.make_graph([node], "body", [], [dense("p")])
    choice = helper.make_node("If", ["c"], ["y"], then_branch=body, else_branch=body)
    inputs = [sparse("a"), dense("b", [3, 2]), dense("c", [], onnx.TensorProto.BOOL)]
    got = session(built([choice], inputs, [dense("y")])).run(None, {"a": csr(splice), "b": B, "c": np.array(True)})
    assert_close(got, [np.float32([[0, 1, 0], [0, 0, 2]]) @ B])
