"""Recognise attention that an exporter spelled out. Whatever lies between the product and the softmax comes along."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from splice_fused import primitives as p
from splice_fused.expr import RESULT, Expr
from splice_fused.fuse.match import Matcher, keeps_shape
from splice_fused.primitives import Tensor
from splice_fused.sizes import Shape, hint, product, same_shape


@dataclass(frozen=True)
class _Operand:
    """What a factor is made of: `base`, perhaps with its last two axes swapped, times some single numbers."""

    base: Tensor
    swapped: bool = False
    factors: tuple[Expr, ...] = ()


def _peeled(matcher: Matcher, operand: _Operand, scaled: bool) -> _Operand:
    """Looks through what keeps the order of the matrices. No tensor has to vanish: those below are read instead."""
    tensor, maker = operand.base, matcher.producers.get(operand.base)
    rank = len(tensor.shape)
    if isinstance(maker, p.Reshape) and same_shape(maker.inputs[0].shape[-2:], tensor.shape[-2:]):
        return _peeled(matcher, replace(operand, base=maker.inputs[0]), scaled)
    if isinstance(maker, p.Transpose) and list(maker.order) == [*range(rank - 2), rank - 1, rank - 2]:
        return _peeled(matcher, replace(operand, base=maker.inputs[0], swapped=not operand.swapped), scaled)
    if scaled and isinstance(maker, p.Map) and maker.epilogue.op == "mul":
        for x, factor in (maker.epilogue.args, maker.epilogue.args[::-1]):
            single = factor.op == "load" and factor.payload.constant is not None and not factor.payload.shape
            if single and x.op == "load" and keeps_shape(maker, x.payload):
                return _peeled(matcher, replace(operand, base=x.payload, factors=(*operand.factors, factor)), scaled)
    return operand


class _Rewriter:
    def __init__(self, matcher: Matcher, node: str) -> None:
        self.matcher, self.node, self.added = matcher, node, list[p.Primitive]()

    def add(self, primitive: p.Primitive) -> Tensor:
        self.added.append(replace(primitive, node=self.node))
        return primitive.output

    def heads(self, operand: _Operand, lead: Shape, swapped: bool, shared: bool) -> Tensor:
        """As [batch, head, position, size]. If `shared`, heads that are copies of their neighbours are left out."""
        base, heads = operand.base, lead[1]
        maker = self.matcher.producers.get(base)
        if shared and isinstance(maker, p.Expand) and len(base.shape) == 5:
            source = maker.inputs[0]
            if same_shape(source.shape, (lead[0], base.shape[1], 1, *base.shape[3:])):
                base, heads = source, base.shape[1]
        base = self.add(p.Reshape([base], Tensor((lead[0], heads, *base.shape[-2:]), "float32")))
        if operand.swapped == swapped:
            return base
        return self.add(p.Transpose([base], Tensor((lead[0], heads, *base.shape[:1:-1]), "float32"), (0, 1, 3, 2)))


def _zeroes_nan(epilogue: Expr) -> bool:
    if epilogue.op != "where" or epilogue.args[0].op != "not":
        return False
    test, zero, rest = epilogue.args
    array = zero.payload.constant if zero.op == "load" else None
    is_nan = test.args[0].op == "equal" and test.args[0].args == (RESULT, RESULT)
    return is_nan and rest is RESULT and array is not None and array.size == 1 and array.item() == 0


def _without_division(scores: Expr) -> Expr:
    """Dividing by a constant takes longer than the rest of a softmax."""
    if scores.op == "div" and (divisor := scores.args[1]).op == "load":
        array = divisor.payload.constant
        if array is not None and not array.ndim and 2.0**-20 < abs(float(array)) < 2.0**20:
            return scores.args[0] * Tensor((), "float32", np.array(1 / float(array), np.float32)).load()
    if scores.op not in ("add", "where"):
        return scores
    return Expr(scores.op, scores.dtype, tuple(map(_without_division, scores.args)))


def _attention(matcher: Matcher, last: p.Product) -> list[p.Primitive] | None:
    rank, softmax = len(last.output.shape), matcher.producers.get(last.inputs[0])
    if not isinstance(softmax, p.Normalize) or softmax.kind != "softmax" or list(softmax.axes) != [rank - 1]:
        return None
    first = matcher.producers.get(softmax.inputs[0])
    if not isinstance(first, p.Product) or first.exact or rank not in (3, 4) or hint(product(first.output.shape)) == 0:
        return None
    alone = matcher.internal(first.output, [softmax]) and matcher.internal(softmax.output, [last])
    alone = alone and last.reads().count(softmax.output) == softmax.reads().count(first.output) == 1
    factors, lead = (*first.inputs, last.inputs[1]), last.output.shape[:-2]
    if not alone or not (softmax.epilogue is RESULT or _zeroes_nan(softmax.epilogue)):
        return None
    if not all(x.constant is None and same_shape(x.shape[:-2], lead) for x in factors) or first.output.shape[-1] == 0:
        return None
    rewriter, lead = _Rewriter(matcher, last.node), (1, *lead)[-2:]
    q, k, v = (_peeled(matcher, _Operand(x), scaled=i < 2) for i, x in enumerate(factors))
    scaled = RESULT
    for factor in (*q.factors, *k.factors):
        scaled *= factor
    inputs = [
        rewriter.heads(q, lead, False, False),
        rewriter.heads(k, lead, True, True),
        rewriter.heads(v, lead, False, True),
    ]
    output = last.output if rank == 4 else Tensor((1, *last.output.shape), last.output.dtype)
    zeroed: Any = "never" if softmax.epilogue is RESULT else "nan"
    rewriter.add(
        p.Attention(inputs, output, _without_division(first.epilogue).of_result(scaled), zeroed, epilogue=last.epilogue)
    )
    rewriter.added[-1].take_over(first, softmax, last)
    if rank == 3:
        rewriter.add(p.Reshape([output], last.output))
    return rewriter.added


def fuse_attention(flow: p.Flow) -> None:
    matcher, primitives = Matcher(flow), list[p.Primitive]()
    for each in flow.primitives:
        replacement = _attention(matcher, each) if isinstance(each, p.Product) else None
        primitives += replacement or [each]
    flow.primitives = primitives
    flow.drop_dead()
