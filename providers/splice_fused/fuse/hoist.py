"""Move a map ahead of the Reshapes and Transposes before it, where it can merge with what computes its operand."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from splice_fused import primitives as p
from splice_fused.expr import Expr
from splice_fused.fuse.match import Matcher
from splice_fused.primitives import Tensor
from splice_fused.sizes import Shape, Size, hint, product, same, same_shape

_MAX_REPEATED = 4096  # Elements of a constant that is repeated to suit a reshape.
_MAX_MOVES = 8  # Without a limit, a long chain of views would take quadratic time.


def hoist_maps(flow: p.Flow) -> None:
    hoister = _Hoister(Matcher(flow))
    for each in flow.primitives:
        hoister.current = each
        if isinstance(each, p.Map):
            hoister.map(each.epilogue, each.output)
        else:
            hoister.add(each)
    flow.primitives = hoister.primitives
    flow.drop_dead()


class _Hoister:
    """Lists a flow's primitives anew. What it adds stands for the same nodes as `current`."""

    def __init__(self, matcher: Matcher) -> None:
        self.primitives: list[p.Primitive] = []
        self.current: p.Primitive
        self._producers = matcher.producers

    def add(self, primitive: p.Primitive) -> Tensor:
        primitive.node, primitive.merged = self.current.node, self.current.merged
        self.primitives.append(primitive)
        self._producers[primitive.output] = primitive
        return primitive.output

    def map(self, expr: Expr, output: Tensor, along: Tensor | None = None, moves: int = 0) -> Tensor:
        """Add a map, as far ahead of the views as it gains from. Once moved, it goes on only `along` that operand."""
        whole = [x for x in expr.loads() if x.constant is None and same_shape(x.shape, output.shape)]
        candidates = [along] if along else whole
        producers = filter(None, map(self._producers.get, candidates)) if moves < _MAX_MOVES else ()
        for view in sorted(filter(self._gain, producers), key=self._gain, reverse=True):
            source = view.inputs[0]
            if isinstance(view, p.Transpose) and len(whole) == 1:
                back = np.argsort(view.order).tolist()
                moved = {x: self._transposed(x, back).load() for x in expr.loads()}
                inner = self.map(expr.substitute(moved), Tensor(source.shape, output.dtype), source, moves + 1)
                return self.add(p.Transpose([inner], output, view.order))
            operands = {x: _regrouped(x, output.shape, source.shape) for x in expr.loads()}
            if isinstance(view, p.Reshape) and all(operands.values()):
                moved = {x: self._reshaped(*each).load() for x, each in operands.items() if each}
                inner = self.map(expr.substitute(moved), Tensor(source.shape, output.dtype), source, moves + 1)
                return self.add(p.Reshape([inner], output))
        return self.add(p.Map([], output, epilogue=expr))

    def _gain(self, view: p.Primitive) -> int:
        """How much a map gains by moving ahead of the view: 0 for nothing.

        It is highest where a kernel's epilogue can take the map. Over a reshaped Expand it saves the Reshape's copy.
        """
        below: p.Primitive | None = view
        for _ in range(_MAX_MOVES):
            if not isinstance(below, p.Reshape | p.Transpose):
                break
            below = self._producers.get(below.inputs[0])
        if isinstance(below, p.Expand):
            return 1 if isinstance(view, p.Reshape) and view.inputs[0] is below.output else 0
        if below is view or not isinstance(below, p.Computation) or isinstance(below, p.Attention):
            return 0
        return 2 if isinstance(below, p.Map) else 3

    def _reshaped(self, x: Tensor, shape: Shape) -> Tensor:
        producer = self._producers.get(x)
        if isinstance(producer, p.Reshape) and same_shape(producer.inputs[0].shape, shape):
            x = producer.inputs[0]
        return p.reshaped(x, shape, self.add) if x.shape else x

    def _transposed(self, x: Tensor, order: Sequence[int]) -> Tensor:
        producer = self._producers.get(x)
        if isinstance(producer, p.Transpose) and np.array_equal(np.argsort(producer.order), order):
            return producer.inputs[0]
        if not x.shape:
            return x
        return p.transposed(self._reshaped(x, (1,) * (len(order) - len(x.shape)) + x.shape), order, self.add)


def _groups(old: Shape, new: Shape) -> list[tuple[range, range]] | None:
    """The shortest runs of axes that hold the same elements before and after a reshape."""
    groups, i, j = [], 0, 0
    while i < len(old) or j < len(new):
        first, start = i, j
        if i < len(old) and same(old[i], 1):
            i += 1
        elif j < len(new) and same(new[j], 1):
            j += 1
        else:
            while i == first or not same(left := product(old[first:i]), right := product(new[start:j])):
                if i == first or (i < len(old) and hint(left) <= hint(right)):
                    i += 1
                else:
                    j += 1
                if i > len(old) or j > len(new):
                    return None
        groups.append((range(first, i), range(start, j)))
    return groups


def _regrouped(x: Tensor, old: Shape, new: Shape) -> tuple[Tensor, Shape] | None:
    """An operand and its shape, once what it broadcasts to is reshaped.

    It must span each group of axes wholly or not at all. A small constant is repeated until it does.
    """
    own, groups = (1,) * (len(old) - len(x.shape)) + x.shape, _groups(old, new)
    if not x.shape:
        return x, ()
    if groups is None:
        return None
    before: list[Size] = []
    after: list[Size] = []
    for old_axes, new_axes in groups:
        spans = not all(same(own[axis], 1) for axis in old_axes)
        before += [old[axis] if spans else 1 for axis in old_axes]
        after += [new[axis] if spans else 1 for axis in new_axes]
    if same_shape(before, own):
        return x, tuple(after)
    count = product(before)
    if x.constant is None or not isinstance(count, int) or count > _MAX_REPEATED:
        return None
    array = np.broadcast_to(x.constant, list(map(hint, before))).copy()
    return Tensor(array.shape, x.dtype, array), tuple(after)
