"""Recognise normalisations that an exporter spelled out."""

from __future__ import annotations

from typing import Literal

from splice_fused.fuse.match import Matcher, Pattern, anything, keeps_shape, mean, op, scalar
from splice_fused.primitives import Flow, Map, Normalize


def _over_spread(value: Pattern) -> Pattern:
    return op("div", value, op("sqrt", op("add", mean("axes", op("mul", value, value)), scalar("epsilon"))))


_X = anything("x")
_PATTERNS: dict[Literal["layer", "rms"], Pattern] = {
    "layer": _over_spread(op("sub", _X, mean("axes", _X))),
    "rms": _over_spread(_X),
}


def fuse_norms(flow: Flow) -> None:
    matcher = Matcher(flow)
    for i, root in enumerate(flow.primitives):
        for kind, pattern in _PATTERNS.items():
            found = matcher.match(pattern, root) if isinstance(root, Map) else None
            if found and keeps_shape(root, found["x"]):
                axes = [axis + len(root.output.shape) for axis in found["axes"]]
                flow.primitives[i] = Normalize([found["x"]], root.output, axes, kind, found["epsilon"], node=root.node)
                break
    flow.drop_dead()
