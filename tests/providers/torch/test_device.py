import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.loader import load_model_tests
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import splice
from splice import errors
from splice_torch import provider
from support.models import alone, assert_close, graph, ints, normal, oracle, placement, session
from support.torch_devices import DECODER, EMPTY_CACHE, decode, on

# Each of these has a standard case that must run on a device without waiting for it.
WITHOUT_WAITING = """
    Abs Acos Acosh Add AffineGrid And ArgMax ArgMin Asin Asinh Atan Atanh Attention AveragePool BatchNormalization
    BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow Cast CastLike CausalConvWithState Ceil
    Celu CenterCropPad Clip Concat ConstantOfShape Conv ConvInteger ConvTranspose Cos Cosh CumProd CumSum DepthToSpace
    DequantizeLinear Div Dropout DynamicQuantizeLinear Einsum Elu Equal Erf Exp Expand Expm1 EyeLike Flatten
    FlexAttention Floor GRU Gather GatherElements GatherND GeGLU Gelu Gemm GlobalAveragePool GlobalLpPool
    GlobalMaxPool Greater GreaterOrEqual GridSample GroupNormalization GroupedMatMul HammingWindow HannWindow
    HardSigmoid HardSwish Hardmax Identity InstanceNormalization IsInf IsNaN LRN LSTM LayerNormalization LeakyRelu
    Less LessOrEqual Log Log1p LogSoftmax LpNormalization LpPool MatMul MatMulInteger Max MaxPool Mean
    MeanVarianceNormalization Min Mish Mod Mul Neg NegativeLogLikelihoodLoss Not OneHot Or PRelu Pad Pow QLinearConv
    QLinearMatMul QuantizeLinear RMSNormalization RNN Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp
    ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize ReverseSequence
    RotaryEmbedding Round Scatter ScatterElements ScatterND Selu Shrink Sigmoid Sign Sin Sinh Slice Softmax
    SoftmaxCrossEntropyLoss Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum SwiGLU Swish Tan Tanh
    TensorScatter ThresholdedRelu Tile TopK Transpose TreeEnsemble Trilu Unsqueeze Upsample Where Xor
"""
REFUSED_IN_THE_RUN = {"test_scatter_elements_mean_integer", "test_scatternd_mean_integer"}  # No exact mean of integers.


class OneSide(TorchDispatchMode):
    """As on CUDA, no operator but a copy takes tensors of both sides. Unlike there, not even 0-d ones."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        sides = {x.device.type for x in tensors if not (x.ndim == 0 and x.is_cpu)}
        assert len(sides) < 2, f"{function} got a stray host tensor"
        return function(*args, **(kwargs or {}))


def shapes_on_meta(opened, feeds):
    binding = opened.io_binding()
    for name, feed in feeds.items():
        binding.bind_cpu_input(name, feed)
    for output in opened.get_outputs():
        binding.bind_output(output.name, "meta")
    with OneSide():
        opened.run_with_iobinding(binding)
    return [tuple(value.shape()) for value in binding.get_outputs()]


def test_no_standard_case_meets_a_stray_host_tensor_or_waits_for_the_device():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = [case for case in load_model_tests(kind="node") if "expanded" not in case.name]
    ran = set()
    for case in cases:
        try:
            opened = alone(case.model.SerializeToString(), on("meta"), log_severity_level=4)
        except errors.UnsupportedOperator:
            continue
        kernels = opened._opened.engine.plan.kernels
        if not kernels or not all(each._program.repeatable for each in kernels) or case.name in REFUSED_IN_THE_RUN:
            continue
        inputs, outputs = (map(to_array, side) for side in case.data_sets[0])
        got = shapes_on_meta(opened, dict(zip((i.name for i in case.model.graph.input), inputs, strict=True)))
        assert got == [output.shape for output in outputs], case.name
        ran.add(case.model.graph.node[0].op_type)
    with_cases = {case.model.graph.node[0].op_type for case in cases}  # An older onnx has fewer.
    assert with_cases.intersection(WITHOUT_WAITING.split()) <= ran
    assert len(ran) > 130


def to_array(datum):
    return onnx.numpy_helper.to_array(datum) if isinstance(datum, onnx.TensorProto) else np.asarray(datum)


def test_a_decoders_shape_arithmetic_runs_on_the_host_inside_one_partition():
    opened = alone(DECODER, on("meta"))
    (partition,) = opened.explain().to_dict()["partitions"]
    hosted = [node["op_type"] for node in partition["nodes"] if node.get("note") == "on the host"]
    assert hosted == ["Shape", "Concat", "Shape", "Squeeze"]
    assert shapes_on_meta(opened, {"tokens": ints(1, 2, 3)[None], "past": EMPTY_CACHE}) == [(1, 3, 10), (1, 2, 3, 4)]


def test_a_size_that_is_fed_is_never_uploaded():
    feeds = {"x": normal(6), "dims": ints(2, 3)}
    opened = alone(graph("twice = Add(dims, dims) y = Expand(x, twice)", feeds), on("meta"))
    assert [each["tensor"] for each in opened.explain().to_dict()["transfers"]] == ["x", "y"]


def test_a_bound_cache_gives_the_same_logits_as_the_reference():
    got, cache = decode(alone(DECODER, on("cpu:1")), "cpu:1")
    want, last = decode(session(DECODER, "numpy"), "cpu")
    assert_close([*got, cache.numpy()], [*want, last.numpy()])


@pytest.mark.parametrize(
    ("body", "bad", "message"), [("y = Gather(x, i)", 3, "out of range"), ("y = Div(x, i)", 0, "divided by zero")]
)
def test_a_fault_on_the_device_is_raised_where_its_result_is_read_even_a_run_later(body, bad, message):
    feeds = {"x": ints(7, 8, 9), "i": ints(1, 1, bad)}
    opened = alone(graph(body, feeds), on("cpu:1"))
    binding = opened.io_binding()
    binding.bind_cpu_input("x", feeds["x"])
    binding.bind_cpu_input("i", feeds["i"])
    binding.bind_output("y", "cpu:1")
    opened.run_with_iobinding(binding)
    with pytest.raises(errors.InvalidArgument, match=message):
        binding.synchronize_outputs()
    good = ints(1, 1, 1)
    with pytest.raises(errors.InvalidArgument, match=message):
        opened.run(None, {"x": binding.get_outputs()[0], "i": good})
    assert opened.run(None, {"x": feeds["x"], "i": good})[0][1] == 8


def test_two_devices_share_a_model_by_node_names():
    feeds = {"x": normal(4, 8)}
    data = graph("[one] a = MatMul(x, w) [two] y = MatMul(a, w)", feeds, w=normal(8, 8))
    opened = session(data, on("cpu:1", nodes=["o*"]), on("cpu:2"))
    assert placement(opened) == [("torch", ["MatMul"]), ("torch@cpu:2", ["MatMul"])]
    assert_close(opened.run(None, feeds), oracle(data, feeds))


def test_a_weight_is_uploaded_once_for_all_partitions_and_plans():
    feeds = {"x": normal(8, 8)}
    opened = session(
        graph("a = MatMul(x, w) b = Det(a) c = Mul(a, b) y = MatMul(c, w)", feeds, w=normal(8, 8)), on("cpu:1")
    )
    opened.run(["a"], feeds)
    assert [name for name, _ in placement(opened)] == ["torch", "numpy", "torch"]
    assert len(opened._opened.lineup.members[0].provider._weights) == 1


@pytest.mark.parametrize(
    ("size", "length", "want"),
    [(8, 3, ["torch", "numpy"]), (1000, 1, ["torch", "numpy"]), (1000, 12, ["torch", "numpy", "torch"])],
)
def test_cheap_nodes_after_an_unsupported_one_return_to_the_device_only_if_they_outweigh_the_transfers(
    size, length, want
):
    chain = " ".join(f"t{i + 1} = Tanh(t{i})" for i in range(length))
    body = f"a = MatMul(x, x) t0 = CumSum(a, axis) {chain}".replace("t0 =", "[odd] t0 =")
    data = graph(body, {"x": np.zeros((size, size), np.float32)}, f"t{length}", axis=np.int64(0))
    opened = session(data, on("meta", nodes=["MatMul*", "Tanh*"]))
    assert [name for name, _ in placement(opened)] == want


def test_a_result_on_the_device_shares_no_memory_with_a_feed():
    feeds = {"x": normal(2, 3)}
    opened = alone(graph("y = Flatten<axis = 0>(x)", feeds), on("cpu:1"))
    fed = splice.OrtValue.ortvalue_from_numpy(feeds["x"], opened._opened.lineup.members[0].device)
    binding = opened.io_binding()
    binding.bind_ortvalue_input("x", fed)
    binding.bind_output("y", "cpu:1")
    opened.run_with_iobinding(binding)
    assert binding.get_outputs()[0].data_ptr() != fed.data_ptr()


def test_a_type_that_torch_lacks_and_inference_missed_goes_to_the_next_provider():
    table = splice.OpTable("odd")
    table.op("Words", domain="test")(lambda x: x.astype(np.uint32))
    feeds = {"x": ints(1, 2, 3, 4).reshape(2, 2)}
    data = graph("a = test.Words(x) y = MatMul(a, a)", feeds)
    opened = session(data, on("cpu:1"), table.spec(), ("numpy", {}), log_severity_level=4)
    (y,) = opened.run(None, feeds)
    assert placement(opened) == [("odd", ["Words"]), ("torch", ["MatMul"])]
    (warning,) = opened.explain().to_dict()["warnings"]
    assert "to the next provider at run time" in warning
    assert (y.dtype, y.tolist()) == (np.uint32, [[7, 10], [15, 22]])


def test_running_out_of_memory_is_a_typed_error_and_the_session_goes_on(monkeypatch):
    feeds = {"x": normal(2, 3)}
    opened = alone(graph("y = Relu(x)", feeds), on("cpu:1"))

    def exhausted(x):
        raise torch.OutOfMemoryError("tried 9 GiB")

    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "relu", exhausted)
        with pytest.raises(errors.OutOfMemory, match=r"smaller batch.*9 GiB"):
            opened.run(None, feeds)
    assert_close(opened.run(None, feeds), [np.maximum(feeds["x"], 0)])


def test_options_for_cuda_are_refused_on_the_cpu():
    with pytest.raises(errors.InvalidArgument, match="needs device='cuda'"):
        provider.TorchProvider(torch.device("cpu"), graphs=True)
