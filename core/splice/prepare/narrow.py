"""The pass that takes a part of a product's rows before the product, so that the others are not computed."""

from __future__ import annotations

from functools import cache

import onnx_ir as ir

from splice.operators.contrib.schema import MICROSOFT
from splice.options import GraphOptimizationLevel
from splice.prepare.context import GraphContext
from splice.prepare.doubts import Doubt, doubts_of
from splice.prepare.draft import Draft
from splice.prepare.order import subgraph

_PRODUCTS = {("", "MatMul"), (MICROSOFT, "MatMulNBits")}
_ELEMENTWISE = {("", name) for name in ("Add", "Cast", "Div", "Identity", "Mul", "Sub", "Tanh")}


def narrow_early(draft: Draft) -> None:
    """Move a Slice or a Gather ahead of the product whose rows it picks, as for the logits of the last position.

    Its axis must not be the last. For one that counts from the front that takes a proved rank, and the ranks in
    an exported decoder rarely are.
    """
    ctx = draft.ctx
    if ctx.optimization_level < GraphOptimizationLevel.ORT_ENABLE_EXTENDED or draft.is_body:
        return
    ahead: dict[ir.Node, ir.Node] = {}
    doubts = cache(lambda: doubts_of(subgraph(draft.nodes, draft.outputs)))
    for node in draft.nodes:
        chain = _from_product(node, ctx) if not node.domain and node.op_type in ("Gather", "Slice") else []
        if not chain or chain[0] in ahead or (axis := _axis_of_rows(node, chain[0], ctx)) is None:
            continue
        if axis < 0 or (not ctx.taken_on_trust and doubts()[chain[0].outputs[0]] < Doubt.RANK):
            _move_ahead(node, chain, draft)
            ahead[chain[0]] = node
    if ahead:
        moved = set(ahead.values())
        draft.nodes = [
            each for node in draft.nodes if node not in moved for each in filter(None, (ahead.get(node), node))
        ]


def _from_product(last: ir.Node, ctx: GraphContext) -> list[ir.Node]:
    """The nodes from a product up to `last`, if each treats all rows alike and only the next reads it."""
    chain: list[ir.Node] = []
    value = last.inputs[0]
    while value and (node := value.producer()) and len(value.uses()) == 1 and not value.is_graph_output():
        others = [ctx.constant(each) for each in node.inputs[1:] if each]
        if any(each is None for each in others) or value in ctx.constants:
            break
        ranks, operator = [each.ndim for each in others if each is not None], (node.domain, node.op_type)
        chain.append(node)
        if operator in _PRODUCTS and (node.domain or ranks == [2]):
            return chain[::-1]
        if operator not in _ELEMENTWISE or max(ranks, default=0) > 1 or "axis" in node.attributes:
            break
        value = node.inputs[0]
    return []


def _axis_of_rows(node: ir.Node, product: ir.Node, ctx: GraphContext) -> int | None:
    """Its axis, if it takes a constant part along one that is not the last, and no more than there is."""
    source, (_, *parameters) = product.inputs[0], ctx.inputs(node)
    shape = source.shape if source else None
    arrays = [ctx.constant(value) if value else None for value in parameters]
    if shape is None or len(shape) < 3 or any(v and each is None for v, each in zip(parameters, arrays, strict=True)):
        return None
    picked = arrays[0] if node.op_type == "Gather" else arrays[2] if len(arrays) > 2 else None
    if picked is None or picked.size != 1:
        return None
    axis = ctx.attributes(node)["axis"] if node.op_type == "Gather" else picked.item()
    return int(axis) if -len(shape) <= axis < -1 or 0 <= axis < len(shape) - 1 else None


def _move_ahead(node: ir.Node, chain: list[ir.Node], draft: Draft) -> None:
    """Let `node` come before the chain. What the chain gives takes the place and the name of its result."""
    source, result, last = chain[0].inputs[0], node.outputs[0], chain[-1].outputs[0]
    assert source and source.shape is not None
    lead = None if result.shape is None else result.shape[:-1]
    is_output = result in draft.outputs
    result.replace_all_uses_with(last, replace_graph_outputs=True)
    node.replace_input_with(0, source)
    chain[0].replace_input_with(0, result)
    last.name, result.name = result.name, f"{node.name}/rows"
    while result.name in draft.values:
        result.name += "_"
    result.type = source.type
    result.shape = None if lead is None else ir.Shape([*lead, source.shape[-1]])
    for value in (each.outputs[0] for each in chain):
        value.shape = None if lead is None or not value.shape else ir.Shape([*lead, value.shape[-1]])
    if is_output:
        draft.outputs = [last if value is result else value for value in draft.outputs]
    for each in (node, chain[0], *(use.node for use in last.uses())):
        draft.ctx.forms.pop(each, None)
