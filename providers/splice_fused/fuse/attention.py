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
    """The operand, traced back through what keeps the order of its matrices, and through factors if `scaled`.

    No tensor has to vanish for this: those further back are read instead.
    """
    tensor, producer = operand.base, matcher.producers.get(operand.base)
    rank = len(tensor.shape)
    if isinstance(producer, p.Reshape) and same_shape(producer.inputs[0].shape[-2:], tensor.shape[-2:]):
        return _peeled(matcher, replace(operand, base=producer.inputs[0]), scaled)
    if isinstance(producer, p.Transpose) and list(producer.order) == [*range(rank - 2), rank - 1, rank - 2]:
        return _peeled(matcher, replace(operand, base=producer.inputs[0], swapped=not operand.swapped), scaled)
    if scaled and isinstance(producer, p.Map) and producer.epilogue.op == "mul":
        for x, factor in (producer.epilogue.args, producer.epilogue.args[::-1]):
            single = factor.op == "load" and factor.payload.constant is not None and not factor.payload.shape
            if single and x.op == "load" and keeps_shape(producer, x.payload):
                return _peeled(matcher, replace(operand, base=x.payload, factors=(*operand.factors, factor)), scaled)
    return operand


class _Rewriter:
    """Collects the primitives that replace one attention."""

    def __init__(self, matcher: Matcher, node: str) -> None:
        self.matcher, self.node, self.added = matcher, node, list[p.Primitive]()

    def add(self, primitive: p.Primitive) -> Tensor:
        self.added.append(replace(primitive, node=self.node))
        return primitive.output

    def heads(self, operand: _Operand, lead: Shape, swapped: bool, shared: bool) -> Tensor:
        """The operand as [batch, head, position, size].

        `swapped` says whether the product reads it transposed. If `shared`, heads that are copies of their neighbours
        are left out.
        """
        base, heads = operand.base, lead[1]
        producer = self.matcher.producers.get(base)
        if shared and isinstance(producer, p.Expand) and len(base.shape) == 5:
            source = producer.inputs[0]
            if same_shape(source.shape, (lead[0], base.shape[1], 1, *base.shape[3:])):
                base, heads = source, base.shape[1]
        base = self.add(p.Reshape([base], Tensor((lead[0], heads, *base.shape[-2:]), "float32")))
        if operand.swapped == swapped:
            return base
        return self.add(p.Transpose([base], Tensor((lead[0], heads, *base.shape[:1:-1]), "float32"), (0, 1, 3, 2)))


def _zeroes_nan(epilogue: Expr) -> bool:
    """Whether the epilogue is where(isnan(RESULT), 0, RESULT)."""
    if epilogue.op != "where" or epilogue.args[0].op != "not":
        return False
    test, zero, rest = epilogue.args
    array = zero.payload.constant if zero.op == "load" else None
    is_nan = test.args[0].op == "equal" and test.args[0].args == (RESULT, RESULT)
    return is_nan and rest is RESULT and array is not None and array.size == 1 and array.item() == 0


def _without_division(scores: Expr) -> Expr:
    """The scores with each division by a constant as a multiplication. It would outlast the rest of a softmax."""
    if scores.op == "div" and scores.args[1].op == "load":
        array = scores.args[1].payload.constant
        if array is not None and not array.ndim and 2.0**-20 < abs(float(array)) < 2.0**20:
            return scores.args[0] * Tensor((), "float32", np.array(1 / float(array), np.float32)).load()
    if scores.op not in ("add", "where"):
        return scores
    return Expr(scores.op, scores.dtype, tuple(map(_without_division, scores.args)))


def _attention(matcher: Matcher, last: p.Product) -> list[p.Primitive] | None:
    """What replaces `last`, if it ends a chain of product, softmax and product that nothing else reads into."""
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
    rewriter = _Rewriter(matcher, last.node)
    if rank == 3:
        lead = (1, *lead)
    q, k = (_peeled(matcher, _Operand(x), scaled=True) for x in first.inputs)
    v = _peeled(matcher, _Operand(last.inputs[1]), scaled=False)
    scaled = RESULT
    for factor in (*q.factors, *k.factors):
        scaled *= factor
    inputs = [
        rewriter.heads(q, lead, swapped=False, shared=False),
        rewriter.heads(k, lead, swapped=True, shared=True),
        rewriter.heads(v, lead, swapped=False, shared=True),
    ]
    output = last.output if rank == 4 else Tensor((1, *last.output.shape), last.output.dtype)
    zeroed: Any = "never" if softmax.epilogue is RESULT else "nan"
    scores = _without_division(first.epilogue).of_result(scaled)
    rewriter.add(p.Attention(inputs, output, scores, zeroed, epilogue=last.epilogue))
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
