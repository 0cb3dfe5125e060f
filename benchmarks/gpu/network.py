"""The checks on a small network that is written both in ONNX and in torch: a training step, and runs from threads."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import onnx
import torch
from torch import Tensor
from torch.nn import functional

import splice
from benchmarks.gpu.answers import relative_error
from benchmarks.gpu.channel import Channel, Result
from splice.training import TrainingSession

LEARNING_RATE = 0.5
THREADS, RUNS = 4, 100
LIMIT = 1e-4  # Far above float32's rounding, and below TF32's.

_GRAPH = """
    <ir_version: 10, opset_import: ["": 20]>
    network (float[batch, 16, 12, 12] x) => (float[batch, 10] scores) {
        features = Conv<pads = [1, 1, 1, 1]>(x, conv_weight, conv_bias)
        active = Gelu(features)
        pooled = GlobalAveragePool(active)
        flat = Flatten(pooled)
        normal = LayerNormalization(flat, norm_weight, norm_bias)
        scores = Gemm<transB = 1>(normal, head_weight, head_bias)
    }
"""
_SHAPES = {
    "conv_weight": (32, 16, 3, 3),
    "conv_bias": (32,),
    "norm_weight": (32,),
    "norm_bias": (32,),
    "head_weight": (10, 32),
    "head_bias": (10,),
}


def _scores(x: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
    """The network in torch, in float64."""
    features = functional.conv2d(x.double(), weights["conv_weight"], weights["conv_bias"], padding=1)
    pooled = functional.gelu(features).mean((2, 3))
    normal = functional.layer_norm(pooled, pooled.shape[1:], weights["norm_weight"], weights["norm_bias"])
    return functional.linear(normal, weights["head_weight"], weights["head_bias"])


def _network(generator: torch.Generator) -> tuple[bytes, dict[str, Tensor]]:
    """The ONNX model, and its weights for `_scores`."""
    weights = {name: 0.3 * torch.randn(shape, generator=generator) for name, shape in _SHAPES.items()}
    model = onnx.parser.parse_model(_GRAPH)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(each.numpy(), name) for name, each in weights.items())
    return model.SerializeToString(), {name: each.double() for name, each in weights.items()}


def _judge(result: Result, errors: Mapping[str, float]) -> None:
    worst = max(errors, key=errors.__getitem__)
    result.summary = f"the largest error is {errors[worst]:.1e}, in {worst}"
    if errors[worst] > LIMIT:
        result.fail(result.summary, "\n".join(f"{name}: {error:.1e}" for name, error in errors.items()))


def train(channel: Channel, name: str, device: str) -> None:
    """Compare one step of gradient descent with autograd's."""
    with channel.step(name) as result:
        generator = torch.Generator().manual_seed(0)
        model, weights = _network(generator)
        x, labels = torch.randn(8, 16, 12, 12, generator=generator), torch.randint(10, (8,), generator=generator)
        session = TrainingSession(model, "cross_entropy", "sgd", LEARNING_RATE, device=device)
        loss = session.step({"x": x.numpy()}, labels.numpy())
        trained = session.get_weights()

        right_loss = functional.cross_entropy(_scores(x, {k: w.requires_grad_() for k, w in weights.items()}), labels)
        right_loss.backward()
        errors = {"the loss": relative_error(torch.tensor(loss), right_loss)}
        for key, before in weights.items():
            gradient = (before - torch.tensor(trained[key])) / LEARNING_RATE
            errors[f"the gradient of {key}"] = relative_error(gradient, before.grad)
        _judge(result, errors)


def run_in_threads(channel: Channel, name: str, device: str) -> None:
    """Run one session from several threads at once, each time on other values."""
    with channel.step(name) as result:
        generator = torch.Generator().manual_seed(0)
        model, weights = _network(generator)
        settings = splice.SessionOptions(allow_fallback=False)
        session = splice.InferenceSession(model, settings, providers=[("torch", {"device": device})])
        batches = [torch.randn(1 + i % 3, 16, 12, 12, generator=generator) for i in range(RUNS)]
        with ThreadPoolExecutor(THREADS) as pool:
            answers = list(pool.map(lambda x: torch.tensor(session.run(None, {"x": x.numpy()})[0]), batches))
        _judge(result, {f"run {i}": relative_error(answers[i], _scores(x, weights)) for i, x in enumerate(batches)})
