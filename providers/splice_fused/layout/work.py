"""About how long a primitive takes, counted in the multiplications of a large product: some 50 to a nanosecond."""

from __future__ import annotations

from splice_fused import primitives as p
from splice_fused.sizes import Size, product

PER_STEP = 2000
PER_ELEMENT = 16
_PER_DECISION = 100  # A branch, or a load that others wait for.
_FETCH = 4  # Fetching a weight takes as long as so many uses of it.
_TREE_DEPTH = 8
_SAMPLES = 8  # Along a side of a region's bin, where its size decides.


def multiplications(op: p.Primitive) -> Size:
    """How many multiplications the plain algorithm would need."""
    if isinstance(op, p.Product | p.BlockProduct):
        return product(op.output.shape) * _depth(op)
    if isinstance(op, p.Conv):
        return product(op.output.shape) * product(op.inputs[1].shape[1:])
    if isinstance(op, p.Attention):
        return (product(op.output.shape) + product(op.inputs[0].shape)) * op.inputs[1].shape[2]
    if isinstance(op, p.Recurrence):
        return product(op.inputs[0].shape) * op.output.shape[-1]
    if isinstance(op, p.Memory):
        return 3 * product(op.inputs[0].shape) * op.inputs[3].shape[3]
    return 0


def _depth(op: p.Product | p.BlockProduct) -> Size:
    return op.depth if isinstance(op, p.BlockProduct) else op.inputs[0].shape[-1]


def work(op: p.Primitive, outputs: Size) -> Size:
    """The work of a primitive whose output has that many elements."""
    match op:
        case p.Product() | p.BlockProduct():
            rest = multiplications(op) + _FETCH * _depth(op) * op.output.shape[-1]
        case p.Conv():
            rest = multiplications(op) + _FETCH * product(op.inputs[1].shape)
        case p.Attention() | p.Recurrence() | p.Memory():
            rest = _FETCH * multiplications(op)
        case p.Pool():
            rest = outputs * _FETCH * op.axes[0].kernel * op.axes[1].kernel
        case p.Regions():
            rest = PER_ELEMENT * (product(op.inputs[0].shape) + outputs * (op.samples or _SAMPLES) ** 2)
        case p.Reduce() | p.Best():
            rest = PER_ELEMENT * product(op.inputs[0].shape)
        case p.Scatter():
            rest = PER_ELEMENT * product(op.inputs[2].shape)
        case p.Trees():
            rest = _PER_DECISION * _TREE_DEPTH * op.output.shape[0] * op.inputs[1].shape[0]
        case p.Suppression():
            rest = product(op.inputs[1].shape) * (_PER_DECISION + op.limit)
        case p.Coupling():
            rest = _PER_DECISION * outputs * op.output.shape[1]
        case _:
            rest = 0
    return PER_ELEMENT * outputs + rest
