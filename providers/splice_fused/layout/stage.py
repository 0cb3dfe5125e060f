"""The state of laying out one flow: where each tensor lies, and the steps so far."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from splice import Unsupported
from splice_fused import primitives as p
from splice_fused.generate.epilogue import Epilogue
from splice_fused.layout.arguments import describe
from splice_fused.layout.maps import emit_copy
from splice_fused.layout.overwrite import overwrites
from splice_fused.layout.schedule import Argument, Machine, Schedule
from splice_fused.layout.steps import Scheduler
from splice_fused.layout.views import Buffer, View, dense
from splice_fused.sizes import Shape, Size, product, running_sums, same_shape

_MAX_BIAS = 1 << 14  # Elements. A larger constant is not searched for subnormals.

Arrange = Callable[[View], View | None]
"""Turns a view shaped like a primitive's output into the axes that its kernel counts, if that takes no copy."""


class Stage(Scheduler):
    """A scheduler that also chooses and remembers where each tensor lies. Every primitive's emitter is given it."""

    def __init__(self, flow: p.Flow, machine: Machine) -> None:
        inputs, outputs, scatters = list(map(_external, flow.inputs)), list(map(_external, flow.outputs)), {}
        for i, o, scatter in overwrites(flow):
            outputs[o] = scatters[scatter.output] = inputs[i]
        super().__init__(Schedule(inputs, outputs), machine)
        self._users = flow.users()
        self._views = {t: dense(b, t.shape, t.dtype) for t, b in zip(flow.inputs, self.schedule.inputs, strict=True)}
        self._homes = {t: dense(b, t.shape, t.dtype) for t, b in zip(flow.outputs, self.schedule.outputs, strict=True)}
        self._homes |= {tensor: dense(buffer, tensor.shape, tensor.dtype) for tensor, buffer in scatters.items()}
        self._outputs = set(flow.outputs)
        self._readers_left: Counter[Buffer] = Counter()
        self._starts: dict[p.Tensor, dict[p.Tensor, Size]] = {}

    def view(self, tensor: p.Tensor) -> View:
        """Where the tensor lies. A constant is stored when it is first asked for."""
        if tensor not in self._views:
            assert tensor.constant is not None
            order = np.argsort(np.negative(tensor.constant.strides), kind="stable").tolist()  # A folded Transpose.
            buffer = self.machine.weights.plain(tensor.constant.transpose(order), tensor.dtype)
            self._views[tensor] = dense(buffer, tensor.shape, tensor.dtype, order)
        return self._views[tensor]

    def bind(self, tensor: p.Tensor, view: View) -> None:
        """Note that the tensor lies in `view`."""
        self._views[tensor] = view
        self._readers_left[view.buffer] += len(self._users[tensor])
        if tensor in self._outputs:  # The caller reads it too.
            self._readers_left[view.buffer] += 1

    def finish(self, primitive: p.Primitive) -> None:
        """Note that the primitive has read its tensors."""
        self._readers_left.subtract(self._views[t].buffer for t in primitive.reads() if t in self._views)

    def fresh(self, shape: Shape, dtype: str = "float32", order: Sequence[int] | None = None) -> View:
        """A dense view of a new buffer."""
        return dense(Buffer(product(shape) * np.dtype(dtype).itemsize), shape, dtype, order)

    def copy(self, view: View, order: Sequence[int] | None = None) -> View:
        """A dense copy of the view, in a new buffer."""
        target = self.fresh(view.shape, view.dtype, order)
        if product(view.shape) != 0:
            emit_copy(self, view, target)
        return target

    def arranged(self, view: View, arrange: Arrange, order: Sequence[int] | None = None) -> View:
        """The view as `arrange` turns it, after a copy if need be. `arrange` must accept a dense view in `order`."""
        result = arrange(view) or arrange(self.copy(view, order))
        if result is None:
            raise Unsupported(f"the sizes at node {self.node!r} are too intricate to lay out")
        return result

    def sole_user(self, tensor: p.Tensor) -> p.Primitive | None:
        users = self._users[tensor]
        return users[0] if len(users) == 1 and tensor not in self._outputs else None

    def order_wanted(self, tensor: p.Tensor) -> list[int]:
        """The order of axes that suits the tensor's reader, so that an attention's heads are written side by side."""
        user, order = self.sole_user(tensor), list(range(len(tensor.shape)))
        if isinstance(user, p.Transpose) and len(order) <= 4 and user.order[-1] == order[-1]:
            return list(user.order)
        return order

    def home(self, tensor: p.Tensor, order: Sequence[int], depth: int = 0) -> View | None:
        """Where the tensor must end up anyway: in an output, or in its part of a Concat."""
        if tensor in self._homes or depth > 16:
            return self._homes.get(tensor)
        for user in self._users[tensor]:
            if isinstance(user, p.Reshape) and user.output in self._outputs and len(self._users[tensor]) == 1:
                return self._homes[user.output].reshape(tensor.shape)
            if isinstance(user, p.Concat) and tensor in self._part_starts(user):
                whole = self.home(user.output, order, depth + 1) or self.fresh(user.output.shape, tensor.dtype, order)
                self._homes[user.output] = whole
                self._readers_left[whole.buffer] += 1  # Never overwritten in place: its parts come at any time.
                return _part(whole, user.axis, self._part_starts(user)[tensor], tensor)
        return None

    def _part_starts(self, concat: p.Concat) -> dict[p.Tensor, Size]:
        """Where on the Concat's axis each input starts that it takes only once."""
        if concat.output not in self._starts:
            counts = Counter(concat.inputs)
            self._starts[concat.output] = {tensor: start for tensor, start in _starts(concat) if counts[tensor] == 1}
        return self._starts[concat.output]

    def place(self, primitive: p.Primitive, order: Sequence[int], arrange: Arrange = lambda view: view) -> View:
        """Choose the memory of the primitive's output, and return it arranged."""
        tensor = primitive.output
        fresh = self.fresh(tensor.shape, tensor.dtype, order)
        for view in filter(None, (self.home(tensor, order), self._spent_operand(primitive, order), fresh)):
            if (result := arrange(view)) is not None:
                self.bind(tensor, view)
                return result
        raise Unsupported(f"the sizes at node {self.node!r} are too intricate to lay out")

    def _spent_operand(self, primitive: p.Primitive, order: Sequence[int]) -> View | None:
        """An operand of the epilogue that nothing reads later. Overwriting it saves fetching the output's lines."""
        if not isinstance(primitive, p.Computation):
            return None
        output = primitive.output
        for tensor in primitive.epilogue.loads():
            view = self.view(tensor)
            if view.buffer.external or self._readers_left[view.buffer] != 1 or tensor.dtype != output.dtype:
                continue
            if same_shape(view.shape, output.shape) and view.is_same(dense(view.buffer, view.shape, view.dtype, order)):
                return view
        return None

    def operands(self, primitive: p.Computation) -> list[View]:
        """The tensors that the epilogue reads, broadcast to the output."""
        biased = isinstance(primitive, p.Conv | p.Product)
        views = [self._bias(tensor) if biased else self.view(tensor) for tensor in primitive.epilogue.loads()]
        return [view.expand(primitive.output.shape) for view in views]

    def _bias(self, tensor: p.Tensor) -> View:
        """The view of an operand that may be a bias, with its subnormals flushed.

        A pruned channel's subnormal bias would slow the next layer down like subnormal weights.
        """
        if tensor.constant is None or tensor.dtype != "float32" or not 1 < tensor.constant.size <= _MAX_BIAS:
            return self.view(tensor)
        buffer = self.machine.weights.plain(tensor.constant, tensor.dtype, flushed=True)
        return dense(buffer, tensor.shape, tensor.dtype)

    def epilogue(
        self, primitive: p.Computation, order: Sequence[int], arrange: Arrange
    ) -> tuple[Epilogue, list[Argument]]:
        """Place the output, with dense rows, and describe it and the operands in the kernel's axes."""
        operands = [self.arranged(view, arrange, order) for view in self.operands(primitive)]
        output = self.place(primitive, order, lambda view: with_dense_rows(arrange(view)))
        return describe(primitive.epilogue.formula(), [output, *operands])


def _external(tensor: p.Tensor) -> Buffer:
    return Buffer(product(tensor.shape) * np.dtype(tensor.dtype).itemsize, external=True)


def with_dense_rows(view: View | None) -> View | None:
    """The view if its last axis is dense, and else None."""
    return view if view and view.has_dense_rows() else None


def concat_parts(concat: p.Concat, whole: View) -> list[View]:
    """Each input's part of the Concat's output, which lies in `whole`."""
    return [_part(whole, concat.axis, start, tensor) for tensor, start in _starts(concat)]


def _starts(concat: p.Concat) -> Iterator[tuple[p.Tensor, Size]]:
    return zip(concat.inputs, running_sums(tensor.shape[concat.axis] for tensor in concat.inputs), strict=False)


def _part(whole: View, axis: int, start: Size, tensor: p.Tensor) -> View:
    part = whole.slice(axis, start, tensor.shape[axis])
    return View(part.buffer, part.dtype, tensor.shape, part.strides, part.offset)
