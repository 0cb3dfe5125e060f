"""Small models, sessions, and comparison with onnxruntime."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import splice
from splice.cli.profile import measure

Level = splice.GraphOptimizationLevel
PROVIDERS = ["numpy", "fused", "torch"]


def model(text, opset=18, **weights):
    """A serialised model of `text`, a graph in ONNX's syntax without its name. Keywords become initializers."""
    imports = f'"": {opset}, "test": 1, "com.microsoft": 1, "ai.onnx.ml": 3'
    proto = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> graph {text}")
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items())
    return proto.SerializeToString()


def graph(body, feeds, outputs="y", opset=18, dynamic=False, **weights):
    """A model whose inputs are declared from `feeds`, with every size open if `dynamic`."""
    proto = onnx.ModelProto.FromString(model(f"() => () {{ {body} }}", opset, **weights))
    for name, array in feeds.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        shape = [None] * array.ndim if dynamic else array.shape
        proto.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, shape))
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
    return proto.SerializeToString()


def normal(*shape, seed=0):
    """Standard normal float32 values, which depend on the shape and the seed alone."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def session(data, *providers, **settings):
    """A session with `settings` as its options. Fallback is on, so numpy may answer for any of the providers."""
    return splice.InferenceSession(data, splice.SessionOptions(**settings), providers)


def alone(data, provider, **settings):
    """A session on one provider, with fallback off."""
    return session(data, provider, allow_fallback=False, **settings)


def leaving(operators, data, provider, **settings):
    """A session in which the provider leaves exactly these operators to numpy. With none, fallback is off."""
    if not operators:
        return alone(data, provider, **settings)
    opened = session(data, provider, **settings)
    assert {op for name, ops in placement(opened) if name == "numpy" for op in ops} == set(operators)
    return opened


def fused(data, target=None, threads=2, **settings):
    """A session on the fused provider alone, with guard pages around every buffer."""
    return alone(data, ("fused", {"target": target, "guard_pages": True}), intra_op_num_threads=threads, **settings)


def oracle(data, feeds):
    """onnxruntime's outputs, with its own rewrites off."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(data, options).run(None, feeds)


def assert_close(got, want, tolerance=1e-5, min_scale=0):
    """Assert that two lists of outputs agree: floats to `tolerance` of the largest expected one, all else exactly."""
    for actual, expected in zip(got, want, strict=True):
        if expected.dtype.kind == "f":
            scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=min_scale))
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)


def assert_both_match(body, feeds, outputs="y", *, target=None, **details):
    """Assert that fused and numpy each give onnxruntime's answer."""
    data = graph(body, feeds, outputs, **details)
    want = oracle(data, feeds)
    assert_close(fused(data, target).run(None, feeds), want)
    assert_close(session(data, "numpy").run(None, feeds), want)


def assert_providers_match(data, feeds, tolerance, declining=(), providers=PROVIDERS):
    """Assert that each provider gives onnxruntime's answer by itself, but that those `declining` leave all to numpy."""
    want = oracle(data, feeds)
    operators = {node.op_type for node in onnx.ModelProto.FromString(data).graph.node}
    for provider in providers:
        opened = leaving(operators if provider in declining else (), data, provider)
        assert_close(opened.run(None, feeds), want, tolerance)


def placement(opened):
    """The provider and the operators of each partition, in running order."""
    partitions = opened.explain().to_dict()["partitions"]
    return [(each["provider"], [node["op_type"] for node in each["nodes"]]) for each in partitions]


def programs(opened):
    """The fused programs of the session's first partition, newest first."""
    made = opened._opened.engine.plan.kernels[0]
    made = getattr(made, "kernel", made).programs
    return made[True] + made[False]


def constants(program):
    return [part for part in program.listing.parts if not isinstance(part, str)]


def kernels(opened, feeds):
    """The kinds of kernel that a run goes through."""
    return [timing.name.split()[0] for _, timing in measure(opened, feeds, 1)]
