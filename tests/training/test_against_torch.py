"""An exported module must train as the module itself does."""

import copy
import io
import warnings
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from splice import SessionOptions
from splice.training import TrainingSession
from support.models import normal, oracle


def cnn():
    block = [nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.Hardswish(), nn.AdaptiveAvgPool2d(1)]
    stem = [nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*stem, *block, nn.Flatten(), nn.Linear(8, 5))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(20, 16), nn.Parameter(torch.randn(1, 6, 16))
        self.first, self.second = nn.LayerNorm(16), nn.LayerNorm(16)
        self.qkv, self.up, self.down = nn.Linear(16, 48, bias=False), nn.Linear(16, 32), nn.Linear(32, 16)
        self.head = nn.Linear(16, 5)
        self.register_buffer("causal", torch.full((6, 6), -torch.inf).triu(1))

    def forward(self, ids):
        x = self.tokens(ids) * 0.5 + self.positions
        q, k, v = (each.unflatten(2, (2, 8)).transpose(1, 2) for each in self.qkv(self.first(x)).split(16, 2))
        x = x + ((q @ k.transpose(2, 3) / 8**0.5 + self.causal).softmax(-1) @ v).transpose(1, 2).flatten(2)
        return self.head((x + self.down(functional.gelu(self.up(self.second(x))))).mean(1))


def batch(make, step):
    rng = np.random.default_rng(step)
    x = normal(8, 3, 10, 10, seed=step) if make is cnn else rng.integers(20, size=(8, 6))
    return x, rng.integers(5, size=8)


@cache
def exported(make, dynamo):
    """A module and its export. It is untrained, so that the exporters merge its equal tensors. Copy it to train it."""
    torch.manual_seed(0)
    module, example = make().eval(), (torch.from_numpy(batch(make, 0)[0]),)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            program = torch.onnx.export(module, example, input_names=["x"], optimize=make is not cnn, verbose=False)
            return module, program.model_proto.SerializeToString()
        options = {"input_names": ["x"], "do_constant_folding": make is not cnn, "opset_version": 14}
        file = io.BytesIO()
        torch.onnx.export(module, example, file, dynamo=False, **options)
        return module, file.getvalue()


@pytest.mark.parametrize("make", [cnn, Transformer])
@pytest.mark.parametrize(
    ("dynamo", "name", "native", "settings"),
    [
        (False, "sgd", torch.optim.SGD, {"momentum": 0.9}),
        (False, "adamw", torch.optim.AdamW, {}),
        (False, "adam", torch.optim.Adam, {"weight_decay": 0.1}),
        (True, "adamw", torch.optim.AdamW, {}),
    ],
)
def test_twenty_steps_track_the_module(tmp_path, make, dynamo, name, native, settings):
    module, data = exported(make, dynamo)
    module = copy.deepcopy(module).train()
    optimizer = native(module.parameters(), 0.01, **settings)
    session = TrainingSession(data, "cross_entropy", name, 0.01, **settings)
    for step in range(20):
        x, labels = batch(make, step)
        optimizer.zero_grad()
        loss = functional.cross_entropy(module(torch.from_numpy(x)), torch.from_numpy(labels))
        loss.backward()
        optimizer.step()
        assert session.step({"x": x}, labels) == pytest.approx(loss.item(), abs=1e-4)

    state = {key: each for key, each in module.state_dict().items() if key != "causal" and each.is_floating_point()}
    weights = session.get_weights()
    assert sorted(each.size for each in weights.values()) == sorted(each.numel() for each in state.values())
    for key in weights.keys() & state.keys():
        np.testing.assert_allclose(weights[key], state[key], atol=1e-4)
    session.eval()
    session.export(tmp_path / "tuned.onnx")
    want = module.eval()(torch.from_numpy(x)).detach()
    np.testing.assert_allclose(session.run(None, {"x": x})[0], want, atol=1e-4)
    np.testing.assert_allclose(oracle(tmp_path / "tuned.onnx", {"x": x})[0], want, atol=1e-4)


def test_a_restriction_holds_for_the_frozen_part():
    options = SessionOptions()
    options.restrict_provider("fused", exclude_ops=["Conv"])
    session = TrainingSession(exported(cnn, False)[1], "mse", "sgd", 0.1, ["9.*"], sess_options=options)
    partitions = session.explain().to_dict()["partitions"]
    assert {each["provider"] for each in partitions for node in each["nodes"] if node["op_type"] == "Conv"} == {"numpy"}


def test_the_frozen_part_runs_on_fused_and_keeps_its_statistics():
    module, data = exported(cnn, False)
    module = copy.deepcopy(module)
    optimizer = torch.optim.SGD(module[-1].parameters(), 0.1)
    session = TrainingSession(data, "mse", "sgd", 0.1, ["9.*"])
    partitions = session.explain().to_dict()["partitions"]
    assert [(each["provider"], len(each["nodes"]) > 1) for each in partitions] == [("fused", True), ("autograd", False)]
    for step in range(3):
        x, y = batch(cnn, step)[0], normal(8, 5, seed=step)
        optimizer.zero_grad()
        loss = functional.mse_loss(module(torch.from_numpy(x)), torch.from_numpy(y))
        loss.backward()
        optimizer.step()
        assert session.step({"x": x}, y) == pytest.approx(loss.item(), abs=1e-5)
    assert list(session.get_weights()) == ["9.weight", "9.bias"]


@pytest.mark.parametrize("make", [cnn, Transformer])
@pytest.mark.parametrize("device", ["cpu:1", "cuda"])
def test_a_device_trains_like_the_cpu(monkeypatch, tmp_path, make, device):
    """`cpu:1` takes the way of a GPU without being one."""
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("There is no GPU.")
    monkeypatch.setattr("splice_torch.memory.open_device", lambda name: torch.device(name.replace("cuda", "cuda:0")))
    sessions = [TrainingSession(exported(make, False)[1], optimizer="sgd", device=each) for each in ("cpu", device)]
    for step in range(4):
        x, labels = batch(make, step)
        assert sessions[1].step({"x": x}, labels) == pytest.approx(sessions[0].step({"x": x}, labels), abs=1e-4)
        sessions[1].export(tmp_path / "state", "train")
        sessions[1] = TrainingSession.load(tmp_path / "state")
