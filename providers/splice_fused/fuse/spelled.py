"""Recognise normalisations and GELU that an exporter spelled out."""

from __future__ import annotations

import math
from typing import Any

from splice_fused.fuse.match import Matcher, Pattern, anything, either, equal_to, keeps_shape, mean, op, scalar
from splice_fused.primitives import Flow, Map, Normalize


def _over_spread(value: Pattern) -> Pattern:
    """A pattern for value / sqrt(mean(value * value) + epsilon)."""
    spread = op("sqrt", op("add", mean("axes", op("mul", value, value)), scalar("epsilon")))
    return either(op("div", value, spread), op("mul", value, op("div", equal_to(1), spread)))


_X, _HALF = anything("x"), equal_to(0.5)
_GATE = op(
    "add",
    op("erf", either(op("div", _X, equal_to(math.sqrt(2))), op("mul", _X, equal_to(math.sqrt(0.5))))),
    equal_to(1),
)
_PATTERNS: dict[Any, Pattern] = {
    "layer": _over_spread(op("sub", _X, mean("axes", _X))),
    "rms": _over_spread(_X),
    "gelu": either(
        op("mul", op("mul", _X, _GATE), _HALF),
        op("mul", op("mul", _X, _HALF), _GATE),
        op("mul", op("mul", _GATE, _HALF), _X),
    ),
}


def fuse_spelled_out(flow: Flow) -> None:
    matcher = Matcher(flow)
    for i, root in enumerate(flow.primitives):
        if not isinstance(root, Map) or root.epilogue.op not in ("mul", "div"):
            continue
        for kind, pattern in _PATTERNS.items():
            found = matcher.match(pattern, root)
            if found and keeps_shape(root, found["x"]):
                flow.primitives[i] = _replacement(root, kind, found)
                break
    flow.drop_dead()


def _replacement(root: Map, kind: Any, found: dict[str, Any]) -> Map | Normalize:
    x = found["x"]
    if kind == "gelu":
        return Map([], root.output, epilogue=x.load().apply("gelu"), node=root.node, merged=root.merged)
    axes = [axis + len(root.output.shape) for axis in found["axes"]]
    return Normalize([x], root.output, axes, kind, found["epsilon"], node=root.node, merged=root.merged)
