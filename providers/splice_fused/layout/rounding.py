"""Round the left factors of products and convolutions to bfloat16, where the CPU multiplies such numbers."""

from __future__ import annotations

from collections.abc import Callable

from splice_fused import primitives as p
from splice_fused.expr import Expr
from splice_fused.primitives import Tensor

_MOVES = (p.Reshape, p.Transpose, p.Slice, p.Concat)


def round_factors(flow: p.Flow, takes_pairs: Callable[[p.Primitive], bool]) -> None:
    """Give the primitives that take pairs a first input of uint16.

    If they alone read a tensor, even through views, what computes it stores it rounded. Otherwise a map rounds a copy,
    so that other readers, such as a skip connection, lose nothing.
    """
    users, takers = flow.users(), set(filter(takes_pairs, flow.primitives))
    only_rounded: set[Tensor] = set()
    for op in reversed(flow.primitives):
        wanted = [_wants_rounded(user, op.output, takers, only_rounded) for user in users[op.output]]
        if wanted and all(wanted) and op.output not in flow.outputs:
            only_rounded.add(op.output)
    copies: dict[Tensor, Tensor] = {}
    primitives: list[p.Primitive] = []

    def rounded(tensor: Tensor, reader: p.Primitive) -> Tensor:
        if tensor.dtype == "float32" and tensor not in copies:
            copies[tensor] = Tensor(tensor.shape, "uint16")
            primitives.append(p.Map([], copies[tensor], epilogue=_to_operand(tensor.load()), node=reader.node))
        return copies.get(tensor, tensor)

    for op in flow.primitives:
        if op in takers:
            op.inputs = [rounded(op.inputs[0], op), *op.inputs[1:]]
        if op.output in only_rounded and isinstance(op, p.Computation):
            op.epilogue, op.output.dtype = _to_operand(op.epilogue), "uint16"
        elif op.output in only_rounded and isinstance(op, _MOVES) and not _is_part_of_floats(op):
            op.inputs, op.output.dtype = [rounded(each, op) for each in op.inputs], "uint16"
        primitives.append(op)
    flow.primitives = primitives


def _wants_rounded(user: p.Primitive, tensor: Tensor, takers: set[p.Primitive], only_rounded: set[Tensor]) -> bool:
    if isinstance(user, _MOVES):
        return user.output in only_rounded
    return user in takers and user.inputs[0] is tensor and user.reads().count(tensor) == 1


def _is_part_of_floats(op: p.Primitive) -> bool:
    """Whether it is a Slice of floats, after which there is less to round."""
    return isinstance(op, p.Slice) and op.inputs[0].dtype == "float32"


def _to_operand(expr: Expr) -> Expr:
    return expr.apply("to_operand", dtype="uint16")
