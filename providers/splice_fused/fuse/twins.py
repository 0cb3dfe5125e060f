"""Compute once what several nodes have asked for, such as the positions that each layer of a decoder needs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from splice_fused import primitives as p
from splice_fused.sizes import Size, same_shape

_SMALL = 16  # Elements. Such constants count as one if they are equal.
_MAX_RIVALS = 8  # Of those that read the same tensors, a primitive is compared with so many.


def merge_twins(flow: p.Flow) -> None:
    """Drop each piece of glue that equals an earlier one. Under an If, that one might not run, or run needlessly."""
    if any(isinstance(each, p.Choice) for each in flow.primitives):
        return
    seen: dict[tuple[object, ...], list[p.Primitive]] = {}
    twins: dict[p.Tensor, p.Tensor] = {}
    kept, outputs = [], set(flow.outputs)
    for op in flow.primitives:
        if twins and not twins.keys().isdisjoint(op.reads()):
            op = _reading(op, twins)
        if isinstance(op, p.Sizes | p.Count | p.Map | p.Gather | p.Reshape) and op.output not in outputs:
            rivals = seen.setdefault((type(op), op.output.dtype, *map(_identity, op.reads())), [])
            if twin := next((each for each in rivals if _is_twin(op, each)), None):
                twins[op.output] = twin.output
                continue
            rivals[:] = [op, *rivals[: _MAX_RIVALS - 1]]
        kept.append(op)
    flow.primitives = kept


def _identity(tensor: p.Tensor) -> Hashable:
    array = tensor.constant
    if array is None or array.size > _SMALL:
        return tensor
    return tensor.dtype, array.dtype, array.shape, array.tobytes()


def _is_twin(op: p.Primitive, other: p.Primitive) -> bool:
    """Both are of one kind, and read the same tensors."""
    if not same_shape(op.output.shape, other.output.shape) or not same_shape(_settings(op), _settings(other)):
        return False
    return not (isinstance(op, p.Map) and isinstance(other, p.Map)) or op.epilogue.formula() == other.epilogue.formula()


def _settings(op: p.Primitive) -> Sequence[Size]:
    match op:
        case p.Sizes():
            return op.values
        case p.Count():
            return op.start, op.step
        case p.Gather():
            return op.axis, int(op.batched)
    return ()


def _reading(op: p.Primitive, twins: dict[p.Tensor, p.Tensor]) -> p.Primitive:
    """The primitive, with each tensor's twin in its place."""
    loads = {tensor: twins[tensor].load() for tensor in op.reads() if tensor in twins}
    op = replace(op, inputs=[twins.get(tensor, tensor) for tensor in op.inputs])
    if isinstance(op, p.Computation):
        op.epilogue = op.epilogue.substitute(loads)
    if isinstance(op, p.Attention):
        op.scores, op.ends = op.scores.substitute(loads), op.ends and twins.get(op.ends, op.ends)
    return op
