"""A small provider for any device, which records what it compiles, and a chain of products to give it."""

import numpy as np

import splice
from support.models import model, normal

FUNCTIONS = {"MatMul": np.matmul, "Relu": lambda x: np.maximum(x, 0), "Neg": np.negative, "Add": np.add}
WEIGHTS = {f"w{k}": normal(32, 32, seed=k) / 6 for k in range(4)}
WEIGHT_BYTES = 4096
CHAIN = model(
    """(float[n, 32] x) => (float[n, 32] y) {
        [first] a = MatMul(x, w0)  [relu] b = Relu(a)  ["/tail/0"] c = MatMul(b, w1)
        ["/tail/1"] d = MatMul(c, w2)  ["/tail/2"] y = MatMul(d, w3) }""",
    **WEIGHTS,
)


class Card:
    def __init__(self, ops=tuple(FUNCTIONS), device=splice.HOST, after=None, compiled=None):
        self.ops, self.device, self.after = ops, device, after or (lambda node, y: y)
        self.compiled = [] if compiled is None else compiled

    def claim(self, free, ctx):
        return [splice.Claim([node]) for node in free if node.op_type in self.ops]

    def compile(self, partition, ctx):
        self.compiled.append(tuple(partition.outputs[0].shape or ()))

        def kernel(inputs):
            values = dict(zip(partition.inputs, inputs, strict=True))
            for node in partition.nodes:
                result = np.asarray(FUNCTIONS[node.op_type](*(values[value] for value in node.inputs)))
                values[node.outputs[0]] = self.after(node, result)
            return [values[value] for value in partition.outputs]

        return kernel


def spec(name="card", kind=Card, **traits):
    return splice.ProviderSpec(name, splice.API_VERSION, kind, **traits)


def run_chain(opened, rows=3):
    """Run CHAIN, check the answer, and give each node's provider in running order."""
    x = normal(rows, 32)
    want = np.maximum(x @ WEIGHTS["w0"], 0) @ WEIGHTS["w1"] @ WEIGHTS["w2"] @ WEIGHTS["w3"]
    np.testing.assert_allclose(opened.run(None, {"x": x})[0], want, atol=1e-4)
    return homes(opened)


def homes(opened):
    return [each["provider"] for each in opened.explain().to_dict()["partitions"] for _ in each["nodes"]]


def reasons(opened, provider="card"):
    return {
        each["node"]: each["reason"] for each in opened.explain().to_dict()["declined"] if each["provider"] == provider
    }
