"""Store a model's weights as int8, with a scale for each output channel. It still computes in floats."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import helper

from splice.model.source import Source
from splice.runtime.mapped import private
from splice.training.normalise import keep_only, unused_name
from splice.training.roles import find_weights
from splice.training.wiring import Wiring

MIN_SIZE = 128  # Under this, the scales and the extra node outweigh the saving.


def with_int8_weights(source: Source) -> Source:
    """A copy of the model in which each larger matrix of weights is int8, with the nodes that restore it."""
    model, weights = onnx.ModelProto(), dict(source.weights)
    model.CopyFrom(source.skeleton)
    graph, wiring, added = model.graph, Wiring(source.skeleton.graph), list[onnx.NodeProto]()
    opset = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 0)
    outputs, inputs = {info.name for info in graph.output}, {info.name for info in graph.input}
    for name in find_weights(source):
        shape, dtype = weights[name].shape, weights[name].dtype
        if sum(size > 1 for size in shape) < 2 or weights[name].size < MIN_SIZE or name in outputs:
            continue
        array, axis = private(weights.pop(name)).astype(np.float32), _channel_axis(wiring, name, shape)
        largest = np.abs(array).max(tuple(i for i in range(array.ndim) if i != axis), keepdims=True)
        scale = (largest / 127).astype(dtype)
        scale[scale == 0] = 1
        levels, step, floats = (unused_name(f"{name}_{part}", weights, wiring.producers, inputs) for part in "qsf")
        weights[levels] = np.rint(array / scale.astype(np.float32)).clip(-127, 127).astype(np.int8)
        if opset >= 13 and dtype == np.float32:
            weights[step] = scale.reshape(-1)
            added.append(helper.make_node("DequantizeLinear", [levels, step], [name], axis=axis))
        else:  # DequantizeLinear has no axis yet, or not this type. Before opset 7, Mul broadcasts only if told to.
            weights[step] = scale if opset >= 7 else scale.reshape(-1)
            added.append(helper.make_node("Cast", [levels], [floats], to=helper.np_dtype_to_tensor_dtype(dtype)))
            added.append(helper.make_node("Mul", [floats, step], [name]))
            if opset < 7:
                added[-1].attribute.extend([helper.make_attribute("broadcast", 1), helper.make_attribute("axis", axis)])
    keep_only(graph.input, inputs - (source.weights.keys() - weights.keys()))
    del graph.node[:]
    graph.node.extend([*added, *source.skeleton.graph.node])
    return Source(model, weights)


def _channel_axis(wiring: Wiring, name: str, shape: tuple[int, ...]) -> int:
    """The axis along which a weight gets its scales. Any gives right results, and that of the outputs the closest."""
    node, position = wiring.uses[name][0]
    flipped = any(each.name == "transB" and each.i for each in node.attribute)
    if position == 1 and node.op_type in ("MatMul", "Gemm", "Attention") and not flipped:
        return len(shape) - 1
    return 1 if node.op_type == "ConvTranspose" else next(i for i, size in enumerate(shape) if size > 1)
