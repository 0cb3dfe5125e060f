"""Tell weights from other constants. A file does not say which is which, so their uses, values and names decide."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from splice.model.source import Source
from splice.runtime.mapped import reading
from splice.training.wiring import MOVES, Use, Wiring

FLOATS = ("float32", "float64", "float16", "bfloat16")

# The inputs that are a layer's parameters.
_PARAMETERS = {
    **dict.fromkeys(["Conv", "ConvTranspose", "FusedConv", "BatchNormalization", "InstanceNormalization"], (1, 2)),
    **dict.fromkeys(["LayerNormalization", "GroupNormalization", "RMSNormalization"], (1, 2)),
    **dict.fromkeys(["SimplifiedLayerNormalization", "PRelu", "BiasGelu", "FastGelu"], (1,)),
    **dict.fromkeys(["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"], (2, 3, 4)),
    **dict.fromkeys(["MatMul", "FusedMatMul", "Gemm", "FusedGemm", "Einsum"], (0, 1, 2)),
    **dict.fromkeys(["RNN", "GRU", "LSTM"], (1, 2, 3, 7)),
    "EmbedLayerNormalization": (2, 3, 4, 5, 6),
    "Attention": (1, 2),
    "MultiHeadAttention": (3,),
    "Gather": (0,),
}
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_CALLED_WEIGHT = re.compile(r"(^|[._/])(weights?|bias|gamma|beta)$", re.IGNORECASE)
_CALLED_OTHER = re.compile(r"(^|[._/])(mask|eps|epsilon|inv_freq|(cos|sin)(_cached?)?|mean|std|var)$", re.IGNORECASE)
_UNNAMED = re.compile(r"Constant(_\d+)?_output_0$|^val_\d+$")
_MASKING = 1e4  # Masks add this much or more, and no trained weight comes near it.


def is_statistic(node: onnx.NodeProto, position: int) -> bool:
    """Whether that input of the node is a running mean or variance."""
    return node.op_type == "BatchNormalization" and position > 2


def find_weights(source: Source) -> list[str]:
    """The names of the constants that training may change."""
    wiring = Wiring(source.skeleton.graph)
    floats = {name: array for name, array in source.weights.items() if array.dtype.name in FLOATS and array.size}
    uses = {name: wiring.real_uses(name) for name in floats}
    in_layers = {name for name in floats if any(i in _PARAMETERS.get(node.op_type, ()) for node, i in uses[name])}
    # What is applied before the first layer is preprocessing. A layer's result stays one even if it is quantised.
    layers = [
        node.output[0] for node in wiring.nodes if node.op_type in _PARAMETERS.keys() - {"Gather"} and node.output
    ]
    learned = wiring.after([*in_layers, *layers], lambda node, _: node.op_type not in ("Shape", "Size"))

    def is_parameter(name: str, array: NDArray[Any], node: onnx.NodeProto, position: int) -> bool:
        """Whether this use of the constant is one that a learned parameter would have."""
        if position < 0:
            return array.size > 1  # It is offered, so that training refuses it and does not skip it silently.
        if position in _PARAMETERS.get(node.op_type, ()):
            return node.op_type != "Gather" or (array.ndim > 1 and not _is_pattern(array))
        if node.op_type not in ("Add", "Sum", "Mul", "Concat") or _is_pattern(array):
            return False
        if _CALLED_WEIGHT.search(name):
            return True
        others = [each for i, each in enumerate(node.input) if i != position and each in learned]
        if array.size == 1:  # A bias only if it follows a layer with one output.
            return node.op_type == "Add" and array.ndim > 0 and any(has_one_output(each) for each in others)
        return bool(others) and (node.op_type != "Mul" or array.size in array.shape)

    def has_one_output(name: str) -> bool:
        node = wiring.producers.get(name)
        if node is None or node.op_type not in _PRODUCTS or node.input[1] not in floats:
            return False
        return floats[node.input[1]].shape[-1 if node.op_type == "MatMul" else 0] == 1

    def is_weight(name: str, array: NDArray[Any]) -> bool:
        if _CALLED_OTHER.search(name) or any(is_statistic(*use) for use in uses[name]):
            return False
        if _UNNAMED.search(name) and _fills_a_gap(array, uses[name]):
            return False
        if not any(is_parameter(name, array, *use) for use in uses[name]):
            return False
        return not (array.size in array.shape and _makes_angles(wiring, name))

    return [name for name, array in floats.items() if is_weight(name, array)]


def _fills_a_gap(array: NDArray[Any], uses: list[Use]) -> bool:
    """Whether it is ones or zeros that an exporter made up, since a normalisation needs a scale and a bias."""
    return all(node.op_type.endswith("Normalization") for node, _ in uses) and set(np.unique(array)) in ({0}, {1})


def _is_pattern(array: NDArray[Any]) -> bool:
    """Whether it is a mask, or a table of sines and cosines. A sample of a large table tells as much as the whole."""
    with reading(array):
        rows = np.atleast_2d(array.squeeze())
        sample = rows[:: max(len(rows) // 64, 1)].astype(np.float64)
    if not (np.abs(sample) < _MASKING).all():
        return True
    values = np.unique(sample)
    if len(values) == 2 and array.size > 2 and 0 in values:
        return True
    is_table = sample.ndim == 2 and len(sample) > 1 and np.abs(values).max() <= 1
    return bool(is_table and (np.allclose((sample**2).mean(1), 0.5, atol=1e-3) or _starts_at_angle_zero(sample)))


def _starts_at_angle_zero(table: NDArray[Any]) -> bool:
    """Whether it is a rotary table: the first row is all cos 0 or sin 0, and the next starts with cos 1 or sin 1."""
    return any((table[0] == f(0)).all() and abs(table[1, 0] - f(1)) < 1e-3 for f in (np.cos, np.sin))


def _makes_angles(wiring: Wiring, name: str) -> bool:
    """Whether it holds frequencies: a vector that multiplies positions on the way to both a sine and a cosine."""
    angles = wiring.after([name], lambda node, _: node.op_type in ("Concat", "Einsum", "MatMul", "Mul", *MOVES))
    return {"Sin", "Cos"} <= {node.op_type for each in angles for node, _ in wiring.uses.get(each, ())}
