"""Move a map ahead of the Reshapes and Transposes before it, where it can merge with what computes its operand."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from splice_fused import primitives as p
from splice_fused.expr import Expr
from splice_fused.fuse.match import Matcher
from splice_fused.primitives import Tensor
from splice_fused.sizes import Shape, Size, hint, same, same_shape


def hoist_maps(flow: p.Flow) -> None:
    hoister = _Hoister(Matcher(flow))
    for each in flow.primitives:
        hoister.current = each
        hoister.map(each.epilogue, each.output) if isinstance(each, p.Map) else hoister.add(each)
    flow.primitives = hoister.primitives
    flow.drop_dead()


class _Hoister:
    def __init__(self, matcher: Matcher) -> None:
        self.primitives: list[p.Primitive] = []
        self.current: p.Primitive
        self._makers = matcher.producers

    def add(self, primitive: p.Primitive) -> Tensor:
        primitive.node, primitive.merged = self.current.node, self.current.merged
        self.primitives.append(primitive)
        self._makers[primitive.output] = primitive
        return primitive.output

    def map(self, expr: Expr, output: Tensor, along: Tensor | None = None) -> Tensor:
        """Once it has moved, it goes on only `along` the same operand."""
        whole = [x for x in expr.loads() if x.constant is None and same_shape(x.shape, output.shape)]
        # The operand that is computed last is the one whose epilogue can take the others.
        for view in sorted(filter(None, map(self._makers.get, [along] if along else whole)), key=self._age):
            if self._age(view) > 0:
                break
            source = view.inputs[0]
            if isinstance(view, p.Transpose) and len(whole) == 1:
                back = np.argsort(view.order).tolist()
                moved = {x: self._transposed(x, back).load() for x in expr.loads()}
                inner = self.map(expr.substitute(moved), Tensor(source.shape, output.dtype), source)
                return self.add(p.Transpose([inner], output, view.order))
            shapes = [_regrouped(x.shape, output.shape, source.shape) for x in expr.loads()]
            if isinstance(view, p.Reshape) and None not in shapes:
                moved = {
                    x: self._reshaped(x, shape or ()).load() for x, shape in zip(expr.loads(), shapes, strict=True)
                }
                return self.add(
                    p.Reshape([self.map(expr.substitute(moved), Tensor(source.shape, output.dtype), source)], output)
                )
        return self.add(p.Map([], output, epilogue=expr))

    def _age(self, view: p.Primitive) -> int:
        """1 if nothing is gained. A map over a reshaped Expand saves the copy that the Reshape would make."""
        below: p.Primitive | None = view
        while isinstance(below, p.Reshape | p.Transpose):
            last, below = below, self._makers.get(below.inputs[0])
        if below is view or below is None:
            return 1
        if isinstance(below, p.Expand):
            return 0 if last is view and isinstance(view, p.Reshape) else 1
        return (
            1
            if not isinstance(below, p.Computation) or isinstance(below, p.Attention)
            else -1
            if isinstance(below, p.Map)
            else -2
        )

    def _reshaped(self, x: Tensor, shape: Shape) -> Tensor:
        maker = self._makers.get(x)
        x = maker.inputs[0] if isinstance(maker, p.Reshape) and same_shape(maker.inputs[0].shape, shape) else x
        if same_shape(x.shape, shape) or not x.shape:
            return x
        if x.constant is not None and x.constant.flags.c_contiguous and all(type(size) is int for size in shape):
            return Tensor(shape, x.dtype, x.constant.reshape(list(map(hint, shape))))
        return self.add(p.Reshape([x], Tensor(shape, x.dtype)))

    def _transposed(self, x: Tensor, order: Sequence[int]) -> Tensor:
        maker = self._makers.get(x)
        if isinstance(maker, p.Transpose) and [maker.order[axis] for axis in order if axis < len(x.shape)] == list(
            range(len(order))
        ):
            return maker.inputs[0]
        if not x.shape:
            return x
        x = self._reshaped(x, (1,) * (len(order) - len(x.shape)) + x.shape)
        return self.add(p.Transpose([x], Tensor(tuple(x.shape[axis] for axis in order), x.dtype), order))


def _regrouped(operand: Shape, old: Shape, new: Shape) -> Shape | None:
    """Its shape once what it broadcasts to is reshaped. It must span each group of axes wholly or not at all."""
    pairs = [(a, b) for a, b in zip((1,) * (len(old) - len(operand)) + operand, old, strict=True) if not same(b, 1)]
    result: list[Size] = []
    left: Size = 1
    right: Size = 1
    spans = False
    for size in new:
        if not same(size, 1):
            if same(left, right):
                spans = bool(pairs) and not same(pairs[0][0], 1)
            right *= size
            while pairs and (hint(left) < hint(right) or (hint(left) == hint(right) and not same(left, right))):
                own, full = pairs.pop(0)
                left *= full
                if not same(own, full if spans else 1):
                    return None
        result.append(size if spans else 1)
    return tuple(result) if not pairs and same(left, right) else None
