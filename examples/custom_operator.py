"""A custom operator in a few lines. The rest of the model runs on the usual providers."""

import numpy as np
import onnx.parser
from onnx_ir import Node

import splice

table = splice.OpTable("shrinker")


def like_its_input(node: Node, ctx: splice.Context) -> list[tuple]:
    """The type and shape of each output. Without them, the fused provider could not take the nodes that follow."""
    return [(x.dtype, x.shape) for x in node.inputs]


@table.op("SoftThreshold", domain="example", types=[np.float32, np.float64], infer=like_its_input)
def soft_threshold(x: np.ndarray, *, by: float = 1.0) -> np.ndarray:
    return np.sign(x) * np.maximum(np.abs(x) - by, 0)


MODEL = """<ir_version: 10, opset_import: ["": 20, "example": 1]>
shrink (float[n] x) => (float[n] y) { doubled = Add(x, x)  y = example.SoftThreshold<by = 3.0>(doubled) }"""

if __name__ == "__main__":
    model = onnx.parser.parse_model(MODEL).SerializeToString()
    session = splice.InferenceSession(model, providers=[table.spec(), "fused"])
    print(session.run(None, {"x": np.array([-2, 1, 4], np.float32)})[0])
    print(session.explain())
