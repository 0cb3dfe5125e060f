"""Load time by the number of nodes, for graphs of three forms.

python benchmarks/loading.py [PROVIDER...]
"""

import sys
import time
from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper

import splice

SIZES = 10_000, 100_000


def chain(i: int) -> onnx.NodeProto:
    kind, others = [("Add", ["w"]), ("Relu", []), ("MatMul", ["w"]), ("Mul", ["v0"])][i % 4]
    return helper.make_node(kind, [f"v{i}", *others], [f"v{i + 1}"])


def elementwise(i: int) -> onnx.NodeProto:
    return helper.make_node("Neg" if i % 2 else "Relu", [f"v{i}"], [f"v{i + 1}"])


def alternating(i: int) -> onnx.NodeProto:
    """The fused provider leaves Atan to numpy, so each node is a partition."""
    return helper.make_node("Atan" if i % 2 else "Relu", [f"v{i}"], [f"v{i + 1}"])


def seconds(form: Callable[[int], onnx.NodeProto], count: int, provider: str) -> float:
    first, last = (helper.make_tensor_value_info(f"v{i}", onnx.TensorProto.FLOAT, [4, 4]) for i in (0, count))
    weight = onnx.numpy_helper.from_array(np.eye(4, dtype=np.float32), "w")
    graph = helper.make_graph(list(map(form, range(count))), "g", [first], [last], [weight])
    data = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]).SerializeToString()
    start = time.perf_counter()
    with splice.InferenceSession(data, providers=[provider]) as session:
        session.run(None, {"v0": np.zeros((4, 4), np.float32)})
        return time.perf_counter() - start


if __name__ == "__main__":
    for provider in sys.argv[1:] or ["fused", "numpy"]:
        for form in (chain, elementwise, alternating):
            seconds(form, 1000, provider)
            small, large = (seconds(form, count, provider) for count in SIZES)
            print(f"{provider:6} {form.__name__:12} {small:6.2f} s {large:6.1f} s {large / small:5.1f}x", flush=True)
