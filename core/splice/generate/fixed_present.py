"""A rewriter that lets a model which appends to its cache use one buffer as both a past and its present."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

import splice
from splice.generate.nodes import SLICE_WITH_INPUTS, added, added_number
from splice.generate.ports import MASK, present_of
from splice.system.imports import imported

if TYPE_CHECKING:
    from onnx_ir import Model, Value

_FOR_DEVICES_ONLY = True
"""The session knows its providers before it reads the model, and asks this rewriter only if one is on a device."""
_APPENDING = ("Concat", "Attention", "MultiHeadAttention")
_DROPPED = "fixed_present/dropped"


@splice.hookimpl
def splice_rewrite(model: Model) -> None:
    """In a run on one token, have each present drop its first row, so that it is as long as its past.

    A run on more tokens stays as it was. So does a model that takes no mask or no positions, that is merged, or that
    has a state of another kind.
    """
    ir, graph = imported("onnx_ir"), model.graph
    inputs = {str(value.name): value for value in graph.inputs}
    outputs = {value.name: position for position, value in enumerate(graph.outputs)}
    positions = {past: outputs[present_of(name)] for name, past in inputs.items() if present_of(name) in outputs}
    if not inputs.keys() >= {"input_ids", MASK, "position_ids"} or "use_cache_branch" in inputs:
        return
    if model.opset_imports.get("", 0) < SLICE_WITH_INPUTS or not positions:
        return
    if not all(_appends(past, graph.outputs[position]) for past, position in positions.items()):
        return

    numbers = {"one": 1, "end": np.iinfo(np.int64).max, "axis": -2}
    one, end, axis = (added_number(graph, f"fixed_present/{role}", number) for role, number in numbers.items())
    shape = added(graph, "fixed_present/shape", "Shape", [inputs["input_ids"]])
    count = added(graph, "fixed_present/count", "Gather", [shape, one])
    is_step = added(graph, "fixed_present/is_step", "Equal", [count, one])
    dropped = added(graph, _DROPPED, "Cast", [is_step], to=int(ir.DataType.INT64))
    for position in positions.values():
        whole = graph.outputs[position]
        name = whole.name
        kept = added(graph, f"{name}/kept", "Slice", [whole, dropped, end, axis])
        whole.name, kept.name = f"{name}/all", name
        kept.type = whole.type
        kept.shape = ir.Shape([*whole.shape[:-2], None, whole.shape[-1]]) if whole.shape else None
        graph.outputs[position] = kept


def is_applied(session: splice.InferenceSession) -> bool:
    return _DROPPED in session._open().engine.signature.tensors


def _appends(past: Value, present: Value) -> bool:
    """Whether the present is the past with further rows, along the last axis but one."""
    node, shape = present.producer(), past.shape
    if node is None or node.op_type not in _APPENDING or shape is None or len(shape) < 3 or isinstance(shape[-2], int):
        return False
    if node.op_type != "Concat":
        return past in node.inputs
    return node.inputs[0] is past and node.attributes.get_int("axis") in (-2, len(shape) - 2)
