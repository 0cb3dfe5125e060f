"""Models of one operator from outside the standard, and ways to run its function body."""

import numpy as np
import onnx
import onnx_ir as ir

import splice
from splice.model.load import Source
from splice.prepare.functions import function_of, inline
from splice_numpy.provider import NumpyProvider
from support.models import PROVIDERS, alone, assert_close, graph, oracle, session

OPSETS = [13, 18, 23]  # Bodies change where ReduceMean, LayerNormalization, Gelu and RMSNormalization do.


def call(node, *inputs, outputs="y", domain="com.microsoft.", opset=21):
    """A model and its feeds. The first input is fed, and the others are constants."""
    names = ["" if x is None else f"i{n}" for n, x in enumerate(inputs)]
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    feeds = {"i0": arrays.pop("i0")}
    listed = ", ".join(name or '""' for name in names)
    results = outputs.replace('"",', "").replace(",", "")
    return graph(f"{outputs} = {domain}{node}({listed})", feeds, results, opset=opset, **arrays), feeds


class StandardOnly(NumpyProvider):
    """A provider that knows the standard's operators and no other."""

    def claim(self, free, ctx):
        return super().claim([node for node in free if onnx.defs.has(node.op_type, node.domain)], ctx)


def on_standard_operators(data):
    return session(data, splice.ProviderSpec("standard", splice.API_VERSION, StandardOnly), allow_fallback=False)


def inlined(data):
    """The model with its one node replaced by its body, which onnx's checker has found valid in the model's opset."""
    proto = onnx.ModelProto.FromString(data)
    proto.graph.node[0].name = "node"
    (node,) = ir.serde.deserialize_model(proto).graph
    result = inline(Source(proto, {}), {"node": function_of(node, 1, {})}).skeleton
    onnx.shape_inference.infer_shapes(result, check_type=True, strict_mode=True)
    context = onnx.checker.C.CheckerContext()
    context.ir_version = result.ir_version
    context.opset_imports = {each.domain: each.version for each in result.opset_import}
    for each in result.graph.node:
        onnx.checker.check_node(each, context)
    return result.SerializeToString()


def octets(*shape, dtype=np.uint8, limit=256, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, limit, shape).astype(dtype)


def int32(*values):
    return np.array(values, np.int32)


def agree(node, *inputs, steps=0, tolerance=2e-5, providers=PROVIDERS, opsets=OPSETS, **details):
    """Each provider alone, and the body in each opset, give onnxruntime's answer. Integers may be `steps` off."""
    data, feeds = call(node, *inputs, **details)
    want = oracle(data, feeds)
    answers = [session(data, provider, allow_fallback=False).run(None, feeds) for provider in providers]
    for opset in opsets:
        data, _ = call(node, *inputs, opset=opset, **details)
        answers += [on_standard_operators(data).run(None, feeds), oracle(inlined(data), feeds)]
    for got in answers:
        if steps:
            assert got[0].dtype == want[0].dtype
            np.testing.assert_allclose(got[0].astype(int), want[0].astype(int), atol=steps, strict=True)
        else:
            assert_close(got, want, tolerance)


def with_open_sizes(node, *inputs, outputs="y"):
    """Like `call`, but every input is fed, and no size is declared."""
    names = ['""' if x is None else f"i{n}" for n, x in enumerate(inputs)]
    feeds = {f"i{n}": np.asarray(x) for n, x in enumerate(inputs) if x is not None}
    body = f"{outputs} = com.microsoft.{node}({', '.join(names)})"
    return graph(body, feeds, outputs.replace(",", ""), dynamic=True), feeds


def agree_whatever_is_known(node, *inputs, outputs="y"):
    """As `agree`. And with open sizes, for which the operator has no body, numpy gives onnxruntime's answer too."""
    agree(node, *inputs, outputs=outputs, opsets=[18])
    data, feeds = with_open_sizes(node, *inputs, outputs=outputs)
    assert_close(alone(data, "numpy").run(None, feeds), oracle(data, feeds), 2e-5)
