"""The classic image networks that ship with onnx, given random weights and compared with onnxruntime.

As they ship, most weights are ConstantOfShape nodes, so every class gets the same score whatever a provider does.
"""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import DATA_DIR

from support.models import PROVIDERS, assert_close, leaving, normal, oracle

NETWORKS = "bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet squeezenet vgg19 zfnet512"
NARROWED = {4096: 256}  # The width of the hidden dense layers, which would hold up to 500 MB.


class Network(NamedTuple):
    data: bytes
    operators: set
    feeds: dict
    expected: list


def random_weight(rng, shape, is_factor, gain):
    """Values that keep a layer's results about as large as its inputs."""
    if is_factor:
        return rng.uniform(0.7, 1.3, shape).astype(np.float32)
    filters = next((size for size in shape if size > 1), 1)
    fan_in = math.prod(shape) // filters
    deviation = math.sqrt(gain / fan_in) if fan_in > 1 else 0.05
    return rng.standard_normal(shape, np.float32) * np.float32(deviation)


def factors(graph):
    """The names of the scales and variances, which must be positive."""
    unsqueezed = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Unsqueeze"}
    names = {unsqueezed[node.input[1]] for node in graph.node if node.op_type == "Mul"}
    return names | {node.input[i] for node in graph.node if node.op_type == "BatchNormalization" for i in (1, 4)}


def with_random_weights(model):
    """The model with its weights as initializers. The logits become its first output."""
    graph, rng = model.graph, np.random.default_rng(0)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    shapes = {name: array.shape for name, array in stored.items() if array.dtype == np.float32}
    shapes |= {
        node.output[0]: stored[node.input[0]].tolist() for node in graph.node if node.op_type == "ConstantOfShape"
    }
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    positive = factors(graph)
    weights = {node.input[1]: stored[node.input[1]] for node in nodes if node.op_type == "Reshape"}
    gain = (
        1 if any(node.op_type == "Sum" for node in nodes) else 2
    )  # A Relu halves the variance; a shortcut adds to it.
    for name, shape in shapes.items():
        weights[name] = random_weight(rng, [NARROWED.get(size, size) for size in shape], name in positive, gain)

    outputs = list(graph.output)
    if nodes[-1].op_type == "Softmax":
        outputs.insert(0, onnx.ValueInfoProto(name=nodes[-1].input[0]))
    inputs = [info for info in graph.input if info.name not in stored]
    initializers = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = onnx.helper.make_graph(nodes, graph.name, inputs, outputs, initializers)
    return onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=4)


def image(seed):
    """Noise over blocks of colour. Noise alone looks the same to every filter once it is pooled."""
    blocks = normal(1, 3, 4, 4, seed=seed).repeat(56, axis=2).repeat(56, axis=3)
    return (blocks + normal(1, 3, 224, 224, seed=seed)) / 4


@pytest.fixture(scope="module", params=NETWORKS.split())
def network(request):
    model = with_random_weights(onnx.load(Path(DATA_DIR, f"light/light_{request.param}.onnx")))
    data, feeds = model.SerializeToString(), {model.graph.input[0].name: image(0)}
    return Network(data, {node.op_type for node in model.graph.node}, feeds, oracle(data, feeds))


def test_the_scores_tell_classes_and_images_apart(network):
    data, _, feeds, (logits, *probabilities) = network
    other = oracle(data, dict.fromkeys(feeds, image(1)))[0]
    assert np.isfinite(logits).all() and len(np.unique(logits)) > 500
    assert np.abs(other - logits).max() > 0.01 * np.abs(logits).max()
    assert all(each.max() < 0.9 for each in probabilities)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_provider_gives_onnxruntimes_scores(network, provider):
    data, operators, feeds, want = network
    left = ["LRN"] if provider == "fused" and "LRN" in operators else []
    with leaving(left, data, provider) as session:
        assert_close(session.run(None, feeds), want, 1e-4)
