"""Each of onnxruntime's public names is offered, or is missing with advice and a line in the manual."""

import inspect
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import splice
from splice import errors
from splice.ort.names import ERRORS
from splice.ort.terms import entries
from splice.ort.terms import providers as aliases
from splice.ort.terms.missing import MISSING
from support.models import graph, model, normal, placement, session

MANUAL = set(re.findall(r"`([\w.]+)`", (Path(__file__).parents[2] / "docs/migrating.md").read_text()))
CLASSES = ["InferenceSession", "SessionOptions", "RunOptions", "IOBinding", "OrtValue"]
CLASSES += ["OrtDevice", "OrtMemoryInfo", "SparseTensor", "AdapterFormat", "LoraAdapter", "OrtArenaCfg"]
LEFTOVERS = {"contextlib", "cuda_version", "import_capi_exception", "package_name", "version"}
RELU = model("(float[n] x) => (float[n] y) { y = Relu(x) }")


@pytest.mark.parametrize("owner", ["splice", *CLASSES])
def test_every_public_name_is_offered_or_documented_as_missing(owner):
    theirs, ours = (onnxruntime, splice) if owner == "splice" else (getattr(m, owner) for m in (onnxruntime, splice))
    names = {name for name in dir(theirs) if name[0] != "_" and not inspect.ismodule(getattr(theirs, name))}
    missing = MISSING.get(owner, {}).keys()
    assert {name for name in names - LEFTOVERS - missing if not hasattr(ours, name)} == set()
    assert missing - MANUAL == set()


@pytest.mark.parametrize("owner", CLASSES)
def test_methods_take_onnxruntimes_keywords(owner):
    theirs, ours = getattr(onnxruntime, owner), getattr(splice, owner)
    for name, method in inspect.getmembers(theirs, lambda each: inspect.isfunction(each) or inspect.ismethod(each)):
        if name[0] != "_" and name not in MISSING.get(owner, ()):
            keywords = {p.name for p in inspect.signature(method).parameters.values() if p.kind != p.POSITIONAL_ONLY}
            if keywords - {"self"} or not isinstance(getattr(ours, name), property):  # A result's `format` is both.
                assert keywords <= inspect.signature(getattr(ours, name)).parameters.keys(), name


def test_every_error_class_is_there():
    state = vars(onnxruntime.capi.onnxruntime_pybind11_state)
    assert {name for name, each in state.items() if inspect.isclass(each) and issubclass(each, Exception)} <= set(
        ERRORS
    )


def test_what_is_missing_says_so(tmp_path):
    with pytest.raises(errors.NotOffered, match="OpTable"):
        splice.SessionOptions().register_custom_ops_library("ops.so")
    with pytest.raises(errors.NotOffered, match="cache"):
        splice.ModelPackage.open()
    assert not isinstance(3, splice.ModelCompiler | None)
    assert not hasattr(splice, "get_ep_devices")
    with pytest.raises(errors.InvalidProtobuf, match=r"Use the \.onnx file"):
        splice.InferenceSession(b"\x14\0\0\0ORTM" + bytes(40))
    with pytest.raises(errors.NotOffered, match=r"\.ort"):
        session(RELU, optimized_model_filepath=tmp_path / "m.ort")


@pytest.mark.parametrize("key", entries.REFUSED)
def test_an_entry_that_would_change_results_is_refused(key):
    assert key in MANUAL
    splice.SessionOptions().add_session_config_entry(key, "0")
    with pytest.raises(errors.NotOffered, match=key):
        splice.SessionOptions().add_session_config_entry(key, entries.REFUSED[key][0])


@pytest.mark.parametrize("name", [aliases.CPU, aliases.DNNL])
def test_the_cpu_names_mean_fused_and_then_numpy(name):
    opened = session(graph("a = Relu(x) y = Asinh(a)", {"x": normal(3)}), name)
    assert placement(opened) == [("fused", ["Relu"]), ("numpy", ["Asinh"])]
    assert opened.get_providers() == list(dict.fromkeys([name, aliases.CPU]))


def test_the_cuda_name_means_torch_on_that_gpu(monkeypatch):
    from splice_torch import memory

    asked = []
    monkeypatch.setattr(aliases, "has_driver", lambda: True)
    monkeypatch.setattr(memory, "open_device", lambda name: asked.append(name) or memory.CPU)
    opened = session(model("(float[2, 2] x) => (y) { y = MatMul(x, x) }"), (aliases.CUDA, {"device_id": "1"}))
    assert (set(asked), placement(opened)) == ({"cuda:1"}, [("torch", ["MatMul"])])
    assert opened.get_provider_options() == {aliases.CUDA: {"device_id": "1"}, aliases.CPU: {}}


def test_without_the_cpu_as_fallback_an_unavailable_provider_is_an_error():
    options = splice.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(errors.ProviderUnavailable), pytest.warns(UserWarning, match="not available"):
        splice.InferenceSession(RELU, options, ["DmlExecutionProvider"])


def test_options_that_do_not_pair_up_mean_the_cpu_only_under_onnxruntimes_names():
    with pytest.warns(UserWarning, match="one dict per provider"):
        assert splice.InferenceSession(RELU, None, [aliases.CUDA, aliases.CPU], [{}]).get_providers() == [aliases.CPU]
    with pytest.raises(errors.InvalidArgument, match="one dict per provider"):
        splice.InferenceSession(RELU, None, ["fused", "numpy"], [{}])


def test_set_providers_keeps_the_shapes_closes_the_old_and_changes_nothing_if_it_fails():
    table, closed = splice.OpTable("mine"), []
    table.close = lambda: closed.append(True)
    opened = session(RELU, table.spec())
    opened.resize({"x": [5]})
    with pytest.raises(errors.UnknownProvider):
        opened.set_providers(["nothing"])
    assert (opened.get_providers(), closed) == (["mine", "numpy"], [])
    opened.set_providers(["fused"])
    assert (opened.get_providers(), opened.get_inputs()[0].shape, closed) == (["fused", "numpy"], [5], [True])


def test_process_wide_settings(monkeypatch):
    monkeypatch.setattr("splice.system.defaults.defaults.seed", None)
    monkeypatch.setattr("splice.system.defaults.defaults.severity", 2)
    noise = model("(float[9] x) => (a, b) { a = RandomNormalLike(x) b = RandomNormalLike(x) }")
    splice.set_seed(5)
    first, second = (session(noise).run(None, {"x": normal(9)}) for _ in range(2))
    np.testing.assert_equal(first, second)
    assert (first[0] != first[1]).all()
    splice.set_default_logger_severity(3)
    assert splice.SessionOptions().log_severity_level == 3
