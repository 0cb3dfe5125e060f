"""Which primitives are needed only in one branch of an If, and the steps that join the branches."""

from __future__ import annotations

from itertools import takewhile
from typing import NamedTuple

from splice_fused import primitives as p
from splice_fused.layout.maps import emit_copy
from splice_fused.layout.stage import Stage


class Condition(NamedTuple):
    flag: p.Tensor
    wanted: bool


Path = tuple[Condition, ...]
"""Conditions that must all hold, the outermost first."""


def paths(flow: p.Flow) -> dict[p.Primitive, Path]:
    """When each primitive has to run: under the conditions that all its readers share.

    It is worked out after fusion, so no pass needs to know of branches.
    """
    if not any(isinstance(primitive, p.Choice) for primitive in flow.primitives):
        return {}
    position = {primitive.output: i for i, primitive in enumerate(flow.primitives)}
    needed: dict[p.Tensor, Path] = dict.fromkeys(flow.outputs, ())
    found = {}
    for i, primitive in reversed(list(enumerate(flow.primitives))):
        path = found[primitive] = _known_before(needed.get(primitive.output, ()), i, position)
        reads = [(tensor, path) for tensor in primitive.reads()]
        if isinstance(primitive, p.Choice):
            flag, yes, no = primitive.inputs
            reads = [(flag, path), (yes, (*path, Condition(flag, True))), (no, (*path, Condition(flag, False)))]
        for tensor, own in reads:
            needed[tensor] = _shared(needed.get(tensor, own), own)
    return found


def _known_before(path: Path, limit: int, position: dict[p.Tensor, int]) -> Path:
    return tuple(takewhile(lambda condition: position.get(condition.flag, -1) < limit, path))


def _shared(a: Path, b: Path) -> Path:
    return tuple(first for first, _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False)))


def emit_choice(stage: Stage, op: p.Choice) -> None:
    flag, yes, no = map(stage.view, op.inputs)
    target, outer = stage.place(op, yes.order()), stage.conditions
    for source, wanted in ((yes, True), (no, False)):
        stage.conditions = [*outer, (flag, wanted)]
        emit_copy(stage, source, target)
    stage.conditions = outer
