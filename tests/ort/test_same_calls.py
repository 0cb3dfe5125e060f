"""Each test is a program written for onnxruntime. It runs on both, and what it observes must be the same."""

import json
import queue
import warnings
from functools import wraps

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import splice
from support.models import model, normal

MODEL = onnx.parser.parse_model(
    """<ir_version: 9, opset_import: ["": 18], producer_name: "p", model_version: 3, domain: "d", doc_string: "doc",
        metadata_props: ["labels": "a,b"]>
    g (float[n, ?, 3] x, float[3] w = {1, 2, 3}, int64[k] i) => (float[n, ?, 3] y, float[?, ?, ?] z, float[] q)
    <float[3] bias = {4, 5, 6}, float two = {2}>
    { b = Mul(bias, two) s = Add(x, w) y = Add(s, b) z = Relu(y) q = Gather(x, i) unused = Neg(x) }"""
).SerializeToString()
FEEDS = {"x": normal(2, 4, 3), "i": np.array([1, 0])}
CPU = "CPUExecutionProvider"


def on_both(program):
    @wraps(program)
    def test(**arguments):
        onnxruntime.set_default_logger_severity(4)
        theirs, ours = (program(**arguments | {"ort": ort}) for ort in (onnxruntime, splice))
        assert theirs is not None
        np.testing.assert_equal(ours, theirs)

    return pytest.mark.parametrize("ort", ["both"])(test)


def described(ports):
    return [(port.name, port.type, port.shape) for port in ports]


def fields(thing, *but):
    names = [name for name in dir(getattr(onnxruntime, type(thing).__name__)) if name[0] != "_" and name not in but]
    values = {name: value for name in names if not callable(value := getattr(thing, name, print))}
    return {name: getattr(value, "name", value) for name, value in values.items()}


@on_both
def test_metadata(ort):
    s = ort.InferenceSession(MODEL)
    ports = s.get_inputs(), s.get_outputs(), s.get_overridable_initializers()
    return list(map(described, ports)), fields(s.get_modelmeta()), s._model_path, s.end_profiling()


@on_both
def test_dimensions_that_exporters_leave_open(ort):
    proto = onnx.load_from_string(model("(float[a, b, c] x) => (float[a, b, c] y) { y = Relu(x) }"))
    for info in (*proto.graph.input, *proto.graph.output):
        first, second, third = info.type.tensor_type.shape.dim
        first.dim_value, second.dim_param, third.dim_param = -1, "?", "?"
    s = ort.InferenceSession(proto.SerializeToString())
    return described(s.get_inputs()), fields(s.get_modelmeta()), s.run(None, {"x": normal(2, 3, 4)})


@on_both
def test_defaults_and_enums(ort):
    enums = ort.GraphOptimizationLevel, ort.ExecutionMode, ort.ExecutionOrder, ort.OrtAllocatorType, ort.OrtMemType
    members = [{name: int(value) for name, value in each.__members__.items()} for each in enums]
    return fields(ort.SessionOptions(), "log_severity_level"), fields(ort.RunOptions()), members


@on_both
@pytest.mark.parametrize("names", [None, [], ["q", "y"], ("z",), {"y": 1}.keys(), np.array(["z"])])
def test_names_in_any_collection(ort, names):
    return ort.InferenceSession(MODEL).run(output_names=names, input_feed=FEEDS, run_options=ort.RunOptions())


@on_both
@pytest.mark.parametrize(
    "changes",
    [
        {"x": [[[1, 2.5, 3]]], "i": [0]},
        {"i": [True, False]},
        {"i": [1.0]},
        {"x": normal(3, 8, 2).T[:, ::-2]},
        {"x": np.zeros((2, 0, 3), np.float32)},
        {"w": np.float32([7, 8, 9])},
    ],
)
def test_feeds(ort, changes):
    return ort.InferenceSession(MODEL).run(None, FEEDS | changes)


@on_both
def test_a_classifier_gives_a_list_of_dicts(ort):
    text = "(float[n, 2] x) => (seq(map(int64, float)) y) { y = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 7]>(x) }"
    s = ort.InferenceSession(model(text))
    (rows,) = s.run(None, {"x": np.float32([[0.25, 0.75]])})
    return described(s.get_outputs()), rows, [type(each) for each in rows[0].popitem()]


@on_both
@pytest.mark.parametrize(
    "arguments",
    [
        {"providers": [CPU]},
        {"providers": (CPU,), "provider_options": [{"arena_extend_strategy": "kSameAsRequested"}]},
        {"providers": [("CUDAExecutionProvider", {"device_id": 7}), CPU]},
        {"providers": ["CoreMLExecutionProvider"]},
    ],
)
def test_providers(ort, arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        s = ort.InferenceSession(MODEL, **arguments)
    before = s.get_providers(), s.get_provider_options(), len(caught)
    s.set_providers([CPU])
    return before, s.get_providers(), s.run(None, FEEDS), CPU in ort.get_available_providers()


@on_both
def test_options_that_change_the_model(ort):
    options, bias = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.float32([-1, 0, 1]))
    options.add_free_dimension_override_by_name("n", 2)
    options.add_initializer("bias", bias)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.inter_op_num_threads, options.execution_mode = 1, ort.ExecutionMode.ORT_PARALLEL
    s = ort.InferenceSession(MODEL, sess_options=options)
    entry = s.get_session_options().get_session_config_entry("session.intra_op.allow_spinning")
    return described(s.get_inputs() + s.get_outputs()), s.run(None, FEEDS), entry


@on_both
@pytest.mark.parametrize("data", ["", "weights.bin"])
def test_the_optimised_model_is_folded_and_standard(ort, tmp_path, data):
    (folder := tmp_path / ort.__name__).mkdir()
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(path := folder / "small.onnx")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", data)
    options.add_session_config_entry("session.optimized_model_external_initializers_min_size_in_bytes", "1")
    ort.InferenceSession(MODEL, options)
    saved = onnxruntime.InferenceSession(path)
    folded = "Mul" not in [node.op_type for node in onnx.load(path).graph.node]
    results = [saved.run(None, FEEDS | more) for more in ({}, {"w": np.float32([7, 8, 9])})]
    return folded, results, fields(saved.get_modelmeta()), sorted(file.name for file in folder.iterdir())


@on_both
def test_external_data_of_a_model_given_as_bytes(ort, tmp_path):
    proto = onnx.load_from_string(model("(float[4] x) => (float[4] y) { y = Add(x, w) }", w=normal(4)))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location=f"{ort.__name__}.bin", size_threshold=0)
    options = ort.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    return ort.InferenceSession((tmp_path / "m.onnx").read_bytes(), options).run(None, {"x": normal(4, seed=1)})


@on_both
def test_profiling(ort, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    s = ort.InferenceSession(MODEL, options)
    results = [s.run(None, FEEDS) for _ in range(3)]
    with open(name := s.end_profiling()) as file:
        events = json.load(file)
    kernels = [event for event in events if event["cat"] == "Node" and event["name"].endswith("_kernel_time")]
    complete = {"op_name", "provider"} <= kernels[0]["args"].keys(), sorted(kernels[0])
    runs = sum(event["name"] == "model_run" for event in events)
    return results, name.startswith(str(tmp_path / "trace_")), complete, runs, s.end_profiling()


@on_both
def test_run_async(ort):
    options, answers = ort.SessionOptions(), queue.SimpleQueue()
    options.intra_op_num_threads = 2
    s, found = ort.InferenceSession(MODEL, options), []
    for feeds in (FEEDS, FEEDS | {"i": np.array([9])}):
        s.run_async(["q"], feeds, lambda results, data, error: answers.put((results, data, bool(error))), "mine")
        found.append(answers.get(timeout=60))
    return found


@on_both
def test_binding_by_address(ort):
    s, y = ort.InferenceSession(MODEL), np.zeros((2, 4, 3), np.float32)
    binding, x = s.io_binding(), FEEDS["x"]
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_ortvalue_input("i", ort.OrtValue.ortvalue_from_numpy(FEEDS["i"], "cpu", 0))
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    binding.bind_output(name="q")
    s.run_with_iobinding(binding, ort.RunOptions())
    value = binding.get_outputs()[1]
    facts = value.shape(), value.data_type(), value.element_type(), value.device_name(), value.tensor_size_in_bytes()
    return y, binding.copy_outputs_to_cpu(), facts, binding._iobinding.get_outputs()[1].numpy()


@on_both
def test_bits_as_another_type(ort):
    value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.uint16([0x3FC0]), onnx.TensorProto.BFLOAT16)
    s = ort.InferenceSession(model("(bfloat16[1] x) => (float[1] y) { y = Cast<to = 1>(x) }"))
    return value.data_type(), s.run_with_ort_values(["y"], {"x": value})[0].numpy()


def opening(text, opset=18):
    return lambda ort: ort.InferenceSession(model(text, opset))


def running(names=None, **changes):
    return lambda ort: ort.InferenceSession(MODEL).run(names, FEEDS | changes)


def terminated(ort):
    (options := ort.RunOptions()).terminate = True
    ort.InferenceSession(MODEL).run(None, FEEDS, options)


def sizes_disagree(ort):
    s = opening("(float[n] a, float[m] b) => (float[n] y) { y = Add(a, b) }")(ort)
    s.run(None, {"a": normal(2), "b": normal(3)})


@pytest.mark.parametrize("ort", [onnxruntime, splice])
@pytest.mark.parametrize(
    ("kind", "program"),
    [
        ("NoSuchFile", lambda ort: ort.InferenceSession("missing.onnx")),
        ("InvalidProtobuf", lambda ort: ort.InferenceSession(b"junk")),
        (TypeError, lambda ort: ort.InferenceSession(3)),
        ("InvalidGraph", opening("(float[n] x) => (float[n] y) { y = Relu<a = 1>(x) }")),
        ("Fail", opening("(float[n] x) => (float[n] y) { y = test.Odd(x) }")),
        ("Fail", opening("(float[n] x) => (float[n] y) { y = Relu(x) }", 99)),
        ("Fail", terminated),
        ("Fail", sizes_disagree),
        (ValueError, lambda ort: ort.InferenceSession(MODEL).run(None, {"x": FEEDS["x"]})),
        (RuntimeError, lambda ort: ort.SessionOptions().get_session_config_entry("nothing")),
        (AttributeError, lambda ort: setattr(ort.SessionOptions(), "intra_threads", 1)),
        ("InvalidArgument", running(other=normal(1))),
        ("InvalidArgument", running(x=np.zeros((2, 4, 3)))),
        ("InvalidArgument", running(x=normal(4, 3))),
        ("InvalidArgument", running(["nothing"])),
        ("InvalidArgument", running(i=np.array([9]))),
    ],
)
def test_the_same_class_catches_the_error(ort, kind, program):
    with pytest.raises(getattr(ort.capi.onnxruntime_pybind11_state, kind) if isinstance(kind, str) else kind):
        program(ort)
