"""Each test is a program written for onnxruntime. It runs on both, and what it observes must be the same."""

import json
import logging
import pickle
import queue
import warnings

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import splice
from support.both import on_both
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


@on_both
def test_raw_bytes_for_strings_keep_their_zeros(ort):
    s = ort.InferenceSession(model("(string[2] x) => (string[2] y) { y = Identity(x) }"))
    return s.run(None, {"x": np.array([b"a\0b\0", "\u00e9ab".encode()], np.void)})[0].tolist()


@on_both
def test_a_sequence_says_its_type(ort):
    s = ort.InferenceSession(model("(float[1] x) => (seq(float[1]) y) { y = SequenceConstruct(x, x) }"))
    (value,) = s.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(normal(1))})
    return value.data_type(), value.element_type(), value.is_tensor_sequence(), value.is_sparse_tensor()


@on_both
@pytest.mark.parametrize("settings", [(8, 0, 4, 2), ({"max_mem": 9, "max_power_of_two_extend_bytes": 3},), ({},)])
def test_arena_settings(ort, settings):
    return fields(ort.OrtArenaCfg(*settings))


@on_both
@pytest.mark.parametrize(
    ("providers", "options"),
    [
        (None, None),
        ([("a", {1: 2}), "b"], None),
        (["a", "c", "a"], [{"x": 1}, {}, {"y": 2}]),
        (3, None),
        ([3], None),
        ([CPU], 3),
        (["a"], ["x"]),
        ([CPU, CPU], [{}]),
        ([("a", {})], [{}]),
    ],
)
def test_the_helper_for_provider_arguments(ort, providers, options):
    home = ort if ort is splice else ort.capi.onnxruntime_inference_collection
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            return home.check_and_normalize_provider_args(providers, options, ["a", "b"]), len(caught)
        except ValueError:
            return "refused"


def with_config(text):
    proto = onnx.load_from_string(MODEL)
    proto.metadata_props.add(key="ort_config", value=text)
    return proto.SerializeToString()


@on_both
@pytest.mark.parametrize(("variable", "keywords"), [("1", {}), ("0", {}), ("0", {"read_config_from_model": 0})])
def test_options_in_the_model_count_if_asked_for(ort, monkeypatch, variable, keywords):
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", variable)
    given = {"intra_op_num_threads": 2, "inter_op_num_threads": 3, "graph_optimization_level": 1}
    s = ort.InferenceSession(with_config(json.dumps({"session_options": given})), **keywords)
    return [int(getattr(s.get_session_options(), name)) for name in given], s.run(None, FEEDS)


@pytest.mark.parametrize("text", ["{", "[]", '{"session_options": {"graph_optimization_level": 7}}'])
def test_broken_options_in_the_model_are_named(text):
    with pytest.raises(splice.errors.InvalidModel, match="ort_config"):
        splice.InferenceSession(with_config(text), read_config_from_model=1)


def test_a_callback_gets_the_log_until_it_is_removed(monkeypatch):
    monkeypatch.setattr("splice.system.defaults.defaults.severity", 2)
    logger, messages = logging.getLogger("splice"), []
    before = logger.level, logger.propagate, list(logger.handlers)
    try:
        splice.set_default_logger_callback(lambda *_: 1 / 0, 0)
        splice.InferenceSession(MODEL)
        splice.set_default_logger_callback(lambda *message: messages.append(message), severity=1)
        splice.InferenceSession(MODEL)
        for wrong in [("text",), (print, 5)]:
            with pytest.raises(RuntimeError):
                splice.set_default_logger_callback(*wrong)
    finally:
        splice.set_default_logger_callback(None)
    assert [(severity, text.split()[0]) for severity, _, _, _, text in messages] == [(1, "Compiled")]
    assert (logger.level, logger.propagate, logger.handlers) == before


@on_both
@pytest.mark.parametrize("providers", [[CPU], ["CoreMLExecutionProvider", CPU]])
@pytest.mark.filterwarnings("ignore:.*CoreML")
def test_the_assignment_of_nodes(ort, providers):
    branches = "then_branch = t () => (float[n] p) { p = Relu(b) }, else_branch = e () => (float[n] q) { q = Abs(b) }"
    body = f"[folded] k = Neg(w) [sum] a = Add(x, k) b = com.microsoft.Gelu(a) [choice] y = If(c)<{branches}>"
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    data = model(f"(float[n] x, bool c) => (float[n] y) {{ {body} }}", w=normal(1))
    return sorted(
        (each.ep_name, [(node.name, node.domain, node.op_type) for node in each.get_nodes()])
        for each in ort.InferenceSession(data, options, providers).get_provider_graph_assignment_info()
    )


def test_under_splices_own_names_a_subgraph_is_a_partition():
    options = splice.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    data = model("(float[3] x) => (y) { a = Relu(x) b = Neg(a) y = Asinh(b) }")
    subgraphs = splice.InferenceSession(data, options).get_provider_graph_assignment_info()
    found = [(each.ep_name, [node.op_type for node in each.get_nodes()]) for each in subgraphs]
    assert found == [("fused", ["Relu", "Neg"]), ("numpy", ["Asinh"])]


def stored_outside(tmp_path):
    """A model with an initializer, a Constant and a body's initializer in a file that is gone, and that file."""
    branch = "() => (float[4] p) <float[4] inner = {0, 0, 0, 0}> { p = Add(b, inner) }"
    body = f"""k = Constant<value = float[4] {{0, 0, 0, 0}}>() a = Add(x, w) b = Mul(a, k)
        y = If(c)<then_branch = t {branch}, else_branch = e () => (float[4] q) {{ q = Neg(b) }}>"""
    proto = onnx.load_from_string(model(f"(float[4] x, bool c) => (float[4] y) {{ {body} }}", w=normal(4)))
    nodes = proto.graph.node
    for seed, tensor in enumerate([nodes[0].attribute[0].t, nodes[3].attribute[0].g.initializer[0]], 1):
        tensor.CopyFrom(onnx.numpy_helper.from_array(normal(4, seed=seed), tensor.name))
    onnx.save(
        proto,
        tmp_path / "m.onnx",
        save_as_external_data=True,
        location="w.bin",
        size_threshold=0,
        convert_attribute=True,
    )
    contents = (tmp_path / "w.bin").read_bytes()
    (tmp_path / "w.bin").unlink()
    return tmp_path / "m.onnx", contents


@on_both
@pytest.mark.parametrize("buffer", [bytes, bytearray, lambda data: np.frombuffer(data, np.float32)])
def test_external_data_in_memory(ort, tmp_path, buffer):
    proto = onnx.load_from_string(model("(float[4] x) => (float[4] y) { y = Add(x, w) }", w=normal(4)))
    contents = buffer(bytes(4) + proto.graph.initializer[0].raw_data + bytes(4))
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], "./data/w.bin", offset=4)
    proto.graph.initializer[0].ClearField("raw_data")
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    options = ort.SessionOptions()
    options.add_external_initializers_from_files_in_memory(["unused", "data/w.bin"], [b"?", contents], [1, 20])
    sessions = [ort.InferenceSession(each, options) for each in (proto.SerializeToString(), tmp_path / "m.onnx")]
    return [each.run(None, {"x": normal(4, seed=1)}) for each in sessions]


def test_files_in_memory_serve_nodes_and_bodies_and_are_not_pickled(tmp_path):
    path, contents = stored_outside(tmp_path)
    options, padded = splice.SessionOptions(), bytearray(contents + bytes(1 << 16))
    options.add_external_initializers_from_files_in_memory(["w.bin"], [padded], [len(padded)])
    padded[:] = bytes(len(padded))
    pickled = pickle.dumps(splice.InferenceSession(path, pickle.loads(pickle.dumps(options)), ["numpy"]))
    (y,) = pickle.loads(pickled).run(None, {"x": np.ones(4, np.float32), "c": np.array(True)})
    np.testing.assert_allclose(y, (1 + normal(4)) * normal(4, seed=1) + normal(4, seed=2), rtol=1e-6)
    assert len(pickled) < 1 << 16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["w.bin"], [bytes(48)], [40]), "40 bytes that were given for 'w.bin' lack tensor"),
        ((["w.bin"], [bytes(48)], [49]), "has 48 bytes"),
        ((["w.bin"], [bytes(48)], []), "one item for each file"),
        ((["w.bin"], ["text"], [4]), "must be bytes"),
        ((["w.bin", "./w.bin"], [b"", b""], [0, 0]), "already have the file"),
        ((["other.bin"], [bytes(48)], [48]), "stored in 'w.bin'"),
    ],
)
def test_wrong_files_in_memory_are_named(tmp_path, arguments, message):
    path, options = stored_outside(tmp_path)[0], splice.SessionOptions()
    with pytest.raises(splice.errors.SpliceError, match=message):
        options.add_external_initializers_from_files_in_memory(*arguments)
        splice.InferenceSession(path.read_bytes(), options)


@pytest.mark.parametrize(("kind", "later"), [(splice.SessionOptions, "_files"), (splice.RunOptions, "_adapters")])
def test_options_that_were_pickled_without_a_later_field_work(kind, later):
    earlier = kind(logid="mine")
    delattr(earlier, later)
    options = pickle.loads(pickle.dumps(earlier))
    s = splice.InferenceSession(MODEL, options if kind is splice.SessionOptions else None, ["numpy"])
    results = s.run(None, FEEDS, options if kind is splice.RunOptions else None)
    np.testing.assert_equal((options.logid, results), ("mine", onnxruntime.InferenceSession(MODEL).run(None, FEEDS)))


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
        ("Fail", lambda ort: ort.InferenceSession(MODEL).get_provider_graph_assignment_info()),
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
