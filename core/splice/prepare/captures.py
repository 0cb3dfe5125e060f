"""The pass that checks what bodies read from outside."""

from __future__ import annotations

from splice.errors import InvalidModel
from splice.prepare.draft import Draft
from splice.prepare.order import bodies, captures
from splice.system.wording import node_text


def check_captures(draft: Draft) -> None:
    """Raise if a body reads a name that no graph around it defines. onnx-ir makes up a value for one."""
    for node in draft.nodes:
        for body in bodies(node):
            for value in captures(body):
                if draft.values.get(value.name) is not value:
                    raise InvalidModel(f"A subgraph of {node_text(node)} uses {value.name!r}, which nothing defines.")
