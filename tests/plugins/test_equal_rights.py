"""A stranger's plugin can play each part that a built-in one plays."""

import sys
from importlib import metadata

import numpy as np
import pytest

import splice
from splice import errors
from splice.ort.terms import providers as ort_providers
from splice.plugins import devices
from splice.training import TrainingSession
from support.models import graph, normal, placement, session

X = {"x": np.float32([-1, 2])}
MODEL = graph("a = Neg(w) b = Add(x, a) y = Relu(b)", X, w=np.float32([1, -1]))
PLUGIN = """import numpy as np
import splice
import splice_torch

seen = []

def create(device="cpu", **options):
    seen.append((device, options))
    table = splice.OpTable("acme", device=splice.HOST if device == "cpu" else splice.Device(device, np.array, np.array))
    table.op("Neg")(lambda x: seen.append("Neg") or -x)
    table.op("Add")(np.add)
    table.op("Relu")(lambda x: x.clip(0))
    return table

def create_trainer(device):
    seen.append("trainer")
    return splice_torch.splice_providers()[0].create(device)

@splice.hookimpl
def splice_providers():
    return [
        splice.ProviderSpec("acme", 1, create, device_kinds=("npu", "cuda")),
        splice.ProviderSpec("trainer", 1, create_trainer),
    ]
"""


@pytest.fixture
def seen(tmp_path, monkeypatch):
    """What the installed plugin has been asked to do."""
    (tmp_path / "plugin_equal.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(metadata, "entry_points", lambda group: [metadata.EntryPoint("acme", "plugin_equal", "splice")])
    yield __import__("plugin_equal").seen
    del sys.modules["plugin_equal"]
    devices._installed.cache_clear()


@pytest.fixture
def plugins_file(tmp_path):
    def write(text):
        (tmp_path / "mine.toml").write_text(f"version = 1\n{text}")
        return tmp_path / "mine.toml"

    return write


def test_a_plugin_is_the_fallback_and_folds_constants_with_the_one_instance(seen, plugins_file):
    table = splice.OpTable("first")
    table.op("Add")(np.add)
    opened = session(MODEL, table.spec(), plugins_file=plugins_file('fallback = "acme"'))
    assert opened.get_providers() == ["first", "acme"]
    assert placement(opened) == [("first", ["Add"]), ("acme", ["Relu"])]
    assert seen == [("cpu", {}), "Neg"]
    assert opened.run(None, X)[0].tolist() == [0, 3]


def test_constants_are_folded_alike_when_the_fallback_may_not_run(seen, plugins_file):
    disabled = plugins_file('[[provider]]\nname = "numpy"\nenabled = false')
    for settings in ({"allow_fallback": False}, {"plugins_file": disabled}):
        assert placement(session(MODEL, "acme", **settings)) == [("acme", ["Add", "Relu"])]
    assert "Neg" not in seen


def test_a_plugin_stands_for_onnxruntimes_cpu_provider(seen, plugins_file):
    opened = session(MODEL, "CPUExecutionProvider", plugins_file=plugins_file('on_cpu = ["acme"]'))
    assert placement(opened) == [("acme", ["Add", "Relu"])]


def test_a_plugin_stands_for_onnxruntimes_cuda_provider_only_if_the_file_lists_it(seen, plugins_file, monkeypatch):
    monkeypatch.setattr(ort_providers, "has_driver", lambda: True)
    cuda = ("CUDAExecutionProvider", {"device_id": 99, "use_tf32": "1"})
    with pytest.warns(UserWarning, match="not available"):
        session(MODEL, cuda)
    assert seen == []
    opened = session(MODEL, cuda, plugins_file=plugins_file('[[provider]]\nname = "acme"'))
    assert placement(opened) == [("acme", ["Add", "Relu"])]
    assert seen[-1] == ("cuda:99", {"allow_tf32": True})


def test_a_value_is_made_on_a_kind_of_device_that_a_plugin_opens(seen):
    value = splice.OrtValue.ortvalue_from_numpy(X["x"], "npu", 2)
    assert repr(value) == "OrtValue(float32[2] on npu:2)"
    assert session(MODEL, ("acme", {"device": "npu:2"})).run(None, {"x": value})[0].tolist() == [0, 3]
    with pytest.raises(errors.InvalidArgument, match=r"no device 'tpu'.*'npu'"):
        splice.OrtValue.ortvalue_from_numpy(X["x"], "tpu")


def test_a_plugin_serves_training_if_it_has_the_method(seen, plugins_file):
    feeds = {"x": normal(4, 3)}
    data = graph("y = MatMul(x, weight)", feeds, weight=normal(3, 2))

    def trainer(name):
        options = splice.SessionOptions(plugins_file=plugins_file(f'training = "{name}"'))
        return TrainingSession(data, "mse", sess_options=options)

    loss = trainer("trainer").step(feeds, np.zeros((4, 2), np.float32))
    assert loss == pytest.approx(np.mean((feeds["x"] @ normal(3, 2)) ** 2), rel=1e-5)
    assert seen == ["trainer"]
    with pytest.raises(errors.PluginError, match="'acme' has no method for_training"):
        trainer("acme")


@pytest.mark.parametrize("line", ['fallback = "acne"', 'training = "acne"', 'on_cpu = ["acne"]'])
def test_a_part_given_to_no_provider_is_named(seen, plugins_file, line):
    with pytest.raises(errors.UnknownProvider, match="Did you mean 'acme'"):
        session(MODEL, plugins_file=plugins_file(line))


@pytest.mark.parametrize("name", ["numpy", "torch"])
def test_a_file_that_only_replaces_a_built_in_provider_changes_neither_folding_nor_training(plugins_file, name):
    path = plugins_file(f'[[provider]]\nname = "{name}"\nmodule = "no_such_module"\noptions = {{ lanes = 2 }}')
    options = splice.SessionOptions(plugins_file=path, allow_fallback=False)
    assert placement(splice.InferenceSession(MODEL, options, ["fused"])) == [("fused", ["Add", "Relu"])]
    data = graph("y = Mul(x, weight)", X, weight=np.float32([1, 1]))
    assert TrainingSession(data, "l1", sess_options=options, providers=["fused"]).step(X, np.float32([0, 0])) == 1.5
