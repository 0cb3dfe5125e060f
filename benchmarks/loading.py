"""The time to the first answer by the number of nodes, for graphs of several forms.

python benchmarks/loading.py [--providers P...] [--forms F...]
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
import onnx
from onnx import NodeProto, helper

import splice

SIZES = 10_000, 100_000


def layers(i: int, _: int) -> NodeProto:
    """A node of a stack of dense layers, in which each product has its own weights."""
    kind, others = [("Add", ["w0"]), ("Relu", []), ("MatMul", [f"w{i}"]), ("Mul", ["v0"])][i % 4]
    return helper.make_node(kind, [f"v{i}", *others], [f"v{i + 1}"])


def elementwise(i: int, _: int) -> NodeProto:
    return helper.make_node("Neg" if i % 2 else "Relu", [f"v{i}"], [f"v{i + 1}"])


def views(i: int, _: int) -> NodeProto:
    return helper.make_node(["Transpose", "Identity", "Flatten", "Relu"][i % 4], [f"v{i}"], [f"v{i + 1}"])


def wide(i: int, count: int) -> NodeProto:
    """A node of a graph in which the first half's results all live until the second half."""
    kind, inputs = ("Softmax", [f"v{i}"]) if i < count // 2 else ("Add", [f"v{i}", f"v{count - i}"])
    return helper.make_node(kind, inputs, [f"v{i + 1}"])


def alternating(i: int, _: int) -> NodeProto:
    """A node of a chain in which each node is a partition, since the fused provider leaves Atan to numpy."""
    return helper.make_node("Atan" if i % 2 else "Relu", [f"v{i}"], [f"v{i + 1}"])


def seconds(form: Callable[[int, int], NodeProto], count: int, provider: str) -> float:
    first, last = (helper.make_tensor_value_info(f"v{i}", onnx.TensorProto.FLOAT, [4, 4]) for i in (0, count))
    nodes, rng = [form(i, count) for i in range(count)], np.random.default_rng(0)
    names = {name for node in nodes for name in node.input if name.startswith("w")}
    weights = [onnx.numpy_helper.from_array(rng.random((4, 4), np.float32), name) for name in sorted(names)]
    graph = helper.make_graph(nodes, "g", [first], [last], weights)
    data = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]).SerializeToString()
    start = time.perf_counter()
    with splice.InferenceSession(data, providers=[provider]) as session:
        session.run(None, {"v0": np.zeros((4, 4), np.float32)})
        return time.perf_counter() - start


if __name__ == "__main__":
    forms = {form.__name__: form for form in (layers, elementwise, views, wide, alternating)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--providers", nargs="+", default=["fused", "numpy"])
    parser.add_argument("--forms", nargs="+", default=list(forms), choices=forms)
    arguments = parser.parse_args()
    for provider in arguments.providers:
        for name in arguments.forms:
            seconds(forms[name], 1000, provider)
            small, large = (seconds(forms[name], count, provider) for count in SIZES)
            print(f"{provider:6} {name:12} {small:6.2f} s {large:6.1f} s {large / small:5.1f}x", flush=True)
