"""Notice a restriction that names what the model does not have."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx

from splice.model.names import node_names
from splice.model.source import Source, all_graphs
from splice.prepare.offers import names_node
from splice.runtime.members import Member
from splice.system.wording import suggestion


def idle_restrictions(source: Source, members: Sequence[Member]) -> Iterator[str]:
    """A warning for each name that fits nothing. It is no error, since one set of options may serve many models."""
    restricted = [each for each in members if any(each.restriction[:3])]
    if not restricted:
        return
    graphs = list(all_graphs(source.skeleton))
    names = [name for graph in graphs for name in node_names(graph.node)]
    used = {each for graph in graphs for n in graph.node for each in (n.op_type, f"{n.domain}.{n.op_type}".lstrip("."))}
    for member in restricted:
        only, excluded, operators, _ = member.restriction
        start = f"Provider {member.base_name!r} is restricted by"
        for pattern in (*(only or ()), *excluded):
            if not any(names_node((pattern,), name) for name in names):
                yield f"{start} {pattern!r}, which names no node of the model.{suggestion(pattern, names)}"
        for operator in operators:
            if operator not in used and "." not in operator and not onnx.defs.has(operator):
                yield f"{start} {operator!r}, which is no operator of the model or of ONNX.{suggestion(operator, used)}"
