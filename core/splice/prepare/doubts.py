"""Tell the shapes that inference has proved from those that rest on a guess.

A guess serves a provider, which checks the sizes that arrive. It must not be stated to the user as a fact.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from itertools import zip_longest

import onnx_ir as ir

from splice.contract import Subgraph
from splice.operators.contrib.schema import MICROSOFT
from splice.prepare.order import reads
from splice.runtime.ports import Dims


class Doubt(IntEnum):
    """How much of an inferred shape may be false. Each level includes those before it."""

    NONE = 0
    NAMES = 1
    SIZES = 2
    RANK = 3


def doubts_of(graph: Subgraph) -> dict[ir.Value, Doubt]:
    """The doubt about each value that a node makes. Whatever is computed from a guess is as doubtful."""
    doubts: dict[ir.Value, Doubt] = {}
    for node in graph.nodes:
        inherited = [doubts.get(value, Doubt.NONE) for value in reads(node)]
        doubts.update(dict.fromkeys(node.outputs, max([_own_doubt(node), *inherited])))
    return doubts


def proved_shape(value: ir.Value, doubt: Doubt) -> Dims | None:
    """A tensor's shape without what is in doubt. None if even its rank is."""
    if value.shape is None or doubt == Doubt.RANK or not isinstance(value.type, ir.TensorType):
        return None
    if doubt == Doubt.SIZES:
        return (None,) * len(value.shape)
    return tuple(dim if isinstance(dim, int) else _proved_name(dim.value, doubt) for dim in value.shape)


def _proved_name(name: str | None, doubt: Doubt) -> str | None:
    """Formulas and the names that inference makes up are left out."""
    return name if name and doubt == Doubt.NONE and name.isidentifier() and not name.startswith("_d") else None


def _own_doubt(node: ir.Node) -> Doubt:
    is_unknown = any(value.shape is None for value in node.outputs if value.name)
    if is_unknown and (node.domain or any(value.shape is None for value in node.inputs if value)):
        return Doubt.RANK
    if not node.domain:
        return _RULES[node.op_type](node) if node.op_type in _RULES else Doubt.NONE
    # The library's rules for these domains are often wrong. Any other shape is a provider's word for its own operator.
    by_library = node.domain in (MICROSOFT, "ai.onnx.ml") and node.op_type != "SparseToDenseMatMul"
    return Doubt.SIZES if by_library else Doubt.NONE


def _is_static(value: ir.Value | None) -> bool:
    return value is not None and value.shape is not None and value.shape.is_static()


def _broadcast(node: ir.Node) -> Doubt:
    """Of two open sizes that meet, inference takes the first, which may be the one that is 1."""
    shapes = [value.shape[::-1] for value in node.inputs if value and value.shape is not None]
    names = [{dim.value for dim in dims if isinstance(dim, ir.SymbolicDim)} for dims in zip_longest(*shapes)]
    return Doubt.NAMES if any(len(each) > 1 for each in names) else Doubt.NONE


def _expand(node: ir.Node) -> Doubt:
    data = node.inputs[0]
    if data is None or data.shape is None:
        return Doubt.RANK
    return Doubt.NONE if data.shape.is_static() else Doubt.NAMES


def _slice(node: ir.Node) -> Doubt:
    """Inference takes fed axes and steps for the defaults, and a slice to lie within an open axis."""
    data, result = node.inputs[0], node.outputs[0]
    axes_and_steps = [value.const_value for value in node.inputs[3:] if value]
    if any(each is None for each in axes_and_steps):
        return Doubt.SIZES
    steps = node.inputs[4] if len(node.inputs) > 4 else None
    if steps and steps.const_value is not None and (steps.const_value.numpy() < 0).any():
        return Doubt.SIZES  # It clamps a start before the axis otherwise than ONNX does.
    if data is None or data.shape is None or result.shape is None:
        return Doubt.NONE
    sizes = zip(data.shape, result.shape, strict=False)
    return Doubt.SIZES if any(isinstance(new, int) and not isinstance(old, int) for old, new in sizes) else Doubt.NONE


def _squeeze(node: ir.Node) -> Doubt:
    """Unless it knows the axes, inference drops those that it knows to be 1."""
    axes = node.inputs[1] if len(node.inputs) > 1 else None
    known = axes.const_value is not None if axes else "axes" in node.attributes or _is_static(node.inputs[0])
    return Doubt.NONE if known else Doubt.RANK


def _resize(node: ir.Node) -> Doubt:
    stretches = node.attributes.get_string("keep_aspect_ratio_policy", "stretch") == "stretch"
    return Doubt.NONE if stretches else Doubt.SIZES


_BROADCASTING = (
    *("Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Einsum", "Equal", "Greater"),
    *("GreaterOrEqual", "Less", "LessOrEqual", "MatMul", "MatMulInteger", "Max", "Mean", "Min", "Mod", "Mul", "Or"),
    *("Pow", "QLinearMatMul", "StringConcat", "Sub", "Sum", "Where", "Xor"),
)
# Inference copies what their bodies declare, or knows nothing of what a container holds.
_OPAQUE = ("ConcatFromSequence", "If", "Loop", "OptionalGetElement", "Scan", "SequenceAt")

_RULES: dict[str, Callable[[ir.Node], Doubt]] = {
    **dict.fromkeys(_BROADCASTING, _broadcast),
    **dict.fromkeys(_OPAQUE, lambda _: Doubt.RANK),
    "Expand": _expand,
    "MelWeightMatrix": lambda _: Doubt.SIZES,
    "Resize": _resize,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Unique": lambda node: Doubt.RANK if "axis" in node.attributes else Doubt.NONE,
}
