"""Find the operators that a model in QDQ form wants computed in integers."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx_ir import Node, Value

from splice.contract import Context

_QUANTIZE, _DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"


class QuantizedValue(NamedTuple):
    """A tensor of integers that stands for `(numbers - zero_point) * scale`."""

    numbers: Value
    scale: NDArray[Any]
    zero_point: NDArray[Any]
    """It has the scale's shape, and is zero if the model leaves it out."""
    axis: int | None
    """The axis, counted from 0, along which the scale varies. None if it is one number, and then it is 0-d."""


class QuantizedGroup(NamedTuple):
    """An operator with the DequantizeLinear nodes before it and the QuantizeLinear after it."""

    node: Node
    nodes: Sequence[Node]
    """All of them, in running order. Nothing else consumes what they compute, except for `output`."""
    inputs: Sequence[QuantizedValue | None]
    """One for each of `ctx.inputs(node)`. None if that is left out, or comes from no DequantizeLinear."""
    output: QuantizedValue
    activation: Node | None
    """A Relu between the operator and the QuantizeLinear."""


def find_quantized_groups(op_types: Collection[str], nodes: Sequence[Node], ctx: Context) -> list[QuantizedGroup]:
    """The groups around these standard operators among `nodes`, in running order. They share no node.

    Scales and zero points are constants, for a whole tensor or along one axis. The operator has one output.
    """
    position = {node: i for i, node in enumerate(nodes)}
    groups, taken = [], set[Node]()
    for node in nodes:
        if node.domain or node.op_type not in op_types or node in taken:
            continue
        after = _sole_consumer(node, position)
        activation = after if after and _is(after, "Relu") else None
        last = _sole_consumer(activation, position) if activation else after
        if last is None or not _is(last, _QUANTIZE) or (output := _quantized(last, last.outputs[0], ctx)) is None:
            continue
        sources = [value.producer() if value else None for value in ctx.inputs(node)]
        inputs = [
            _quantized(each, each.inputs[0], ctx)
            if each and each in position and _is(each, _DEQUANTIZE) and _sole_consumer(each, position) is node
            else None
            for each in sources
        ]
        before = {source for source, found in zip(sources, inputs, strict=True) if source and found}
        if before:
            members = sorted({*before, node, activation or node, last}, key=position.__getitem__)
            groups.append(QuantizedGroup(node, members, inputs, output, activation))
            taken.update(members)
    return groups


def _is(node: Node, op_type: str) -> bool:
    return not node.domain and node.op_type == op_type


def _sole_consumer(node: Node, among: Collection[Node]) -> Node | None:
    """The one node that reads anything of this one, if that is its first output."""
    first, *rest = node.outputs
    if any(value.is_graph_output() for value in node.outputs) or any(value.uses() for value in rest):
        return None
    consumers = first.consumers()
    return consumers[0] if len(consumers) == 1 and consumers[0] in among else None


def _quantized(node: Node, numbers: Value | None, ctx: Context) -> QuantizedValue | None:
    """What a QuantizeLinear gives, or a DequantizeLinear takes."""
    attributes, (_, *parameters) = ctx.attributes(node), node.inputs
    scale, *zero = (ctx.constant(value) for value in parameters if value)
    if numbers is None or numbers.dtype is None or not numbers.dtype.is_integer() or attributes.get("block_size"):
        return None
    if scale is None or (zero_point := zero[0] if zero else np.zeros(scale.shape, numbers.dtype.numpy())) is None:
        return None
    if scale.size == zero_point.size == 1:
        return QuantizedValue(numbers, scale.reshape(()), zero_point.reshape(()), None)
    axis, rank = attributes.get("axis", 1), len(numbers.shape or ())
    if scale.ndim != 1 or zero_point.shape != scale.shape or not -rank <= axis < rank:
        return None
    return QuantizedValue(numbers, scale, zero_point, axis % rank)
