"""Weights and attributes that no feed could make right, found at load time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import onnx
import onnx_ir as ir

from splice.errors import InvalidModel
from splice.prepare.context import GraphContext
from splice.system.wording import node_text, operator_name, shape_text

Shapes = Sequence[tuple[int, ...] | None]
"""The shapes of a node's inputs, with None for each that is not a constant."""


def check_settings(node: ir.Node, ctx: GraphContext) -> None:
    """Raise InvalidModel if the node's weights and attributes contradict each other or its operator."""
    if check := _CHECKS.get(operator_name(node)):
        arrays = [ctx.constant(value) if value else None for value in node.inputs]
        shapes = [None if array is None else array.shape for array in arrays]
        if problem := next(check([*shapes, None, None], ctx.attributes(node)), None):
            raise InvalidModel(f"The model's {node_text(node)} {problem}. Export the model again.")


def _window(_: Shapes, attributes: Mapping[str, Any], axes: int = 0) -> Iterator[str]:
    axes = axes or len(attributes.get("kernel_shape", ()))
    for name in ("kernel_shape", "strides", "dilations"):
        values = attributes.get(name)
        if values and (min(values) < 1 or (axes and len(values) != axes)):
            yield f"has {name} {values}, and needs one positive number for each of its {axes or 'spatial'} axes"
    if (pads := attributes.get("pads")) and axes and len(pads) != 2 * axes:
        yield f"has pads {pads}, and needs two for each of its {axes} axes"


def _conv(transposed: bool, shapes: Shapes, attributes: Mapping[str, Any]) -> Iterator[str]:
    weights, bias, groups = shapes[1], shapes[2], attributes["group"]
    if groups < 1:
        yield f"has group {groups}"
    if weights is not None:
        has = f"has weights of shape {shape_text(weights)}"
        if len(weights) < 3:
            yield f"{has}, and needs three axes or more"
        if (kernel := attributes.get("kernel_shape")) and tuple(kernel) != weights[2:]:
            yield f"{has}, and kernel_shape {kernel}"
        if weights[0] % groups:
            yield f"{has}, which group {groups} does not divide"
        if bias is not None and bias != (weights[1] * groups if transposed else weights[0],):
            yield f"{has}, and a bias of shape {shape_text(bias)}"
    yield from _window(shapes, attributes, len(weights) - 2 if weights else 0)


def _recurrent(gates: int, shapes: Shapes, attributes: Mapping[str, Any]) -> Iterator[str]:
    if (hidden := attributes.get("hidden_size")) is not None:
        directions = 2 if attributes["direction"] == "bidirectional" else 1
        rows = gates * hidden
        features = (shapes[1] or ())[-1:]
        wanted = {"W": (directions, rows, *features), "R": (directions, rows, hidden), "B": (directions, 2 * rows)}
        for (name, want), shape in zip(wanted.items(), shapes[1:], strict=False):
            if shape is not None and shape != want:
                yield f"has {name} of shape {shape_text(shape)}, and its hidden_size needs {shape_text(want)}"


def _per_channel(shapes: Shapes, _: Mapping[str, Any]) -> Iterator[str]:
    found = dict.fromkeys(shape for shape in shapes[1:] if shape is not None)
    if len(found) > 1:
        yield f"has parameters of the shapes {' and '.join(map(shape_text, found))}, which must be equal"


def _gemm(shapes: Shapes, _: Mapping[str, Any]) -> Iterator[str]:
    for shape in shapes[:2]:
        if shape is not None and len(shape) != 2:
            yield f"takes matrices, and has weights of shape {shape_text(shape)}"


def _transpose(_: Shapes, attributes: Mapping[str, Any]) -> Iterator[str]:
    perm = attributes.get("perm", ())
    if sorted(axis + len(perm) if axis < 0 else axis for axis in perm) != [*range(len(perm))]:
        yield f"has perm {perm}, which does not name each axis once"


def _cast(_: Shapes, attributes: Mapping[str, Any]) -> Iterator[str]:
    if isinstance(to := attributes["to"], int) and to not in onnx.helper.get_all_tensor_dtypes():
        yield f"casts to {to}, which is not one of ONNX's element types"


def _einsum(_: Shapes, attributes: Mapping[str, Any]) -> Iterator[str]:
    if isinstance(attributes["equation"], bytes):
        yield "has an equation that is not text"


def _attention(_: Shapes, attributes: Mapping[str, Any]) -> Iterator[str]:
    if attributes["is_causal"] not in (0, 1):
        yield f"has is_causal {attributes['is_causal']}, which must be 0 or 1"


def _blocks(shapes: Shapes, attributes: Mapping[str, Any]) -> Iterator[str]:
    size, bits = attributes["block_size"], attributes["bits"]
    blocks = attributes["N"] * -(-attributes["K"] // size)
    for name, shape, count in (("weights", shapes[1], blocks * size * bits // 8), ("scales", shapes[2], blocks)):
        if shape is not None and math.prod(shape) != count and not attributes["weight_prepacked"]:
            yield f"has {name} of shape {shape_text(shape)}, and its attributes need {count} values"
    packed = attributes["N"] * -(-blocks // attributes["N"] * bits // 8)
    if (shape := shapes[3]) is not None and math.prod(shape) not in (blocks, packed):
        yield f"has zero points of shape {shape_text(shape)}, and its attributes need {packed} bytes"


_CHECKS: dict[str, Callable[[Shapes, Mapping[str, Any]], Iterator[str]]] = {
    "Conv": partial(_conv, False),
    "ConvTranspose": partial(_conv, True),
    **dict.fromkeys(["MaxPool", "AveragePool", "LpPool"], _window),
    **{name: partial(_recurrent, gates) for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4))},
    **dict.fromkeys(["BatchNormalization", "InstanceNormalization"], _per_channel),
    "Gemm": _gemm,
    "Transpose": _transpose,
    "Cast": _cast,
    "Einsum": _einsum,
    "Attention": _attention,
    "com.microsoft.MatMulNBits": _blocks,
}
