"""What `explain()` returns."""

from __future__ import annotations

import copy
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from splice.plan.steps import Compute, Plan


class Explanation:
    """Which node runs where and why. Print it, or take `to_dict()`."""

    def __init__(self, plan: Plan, warnings: Sequence[str]) -> None:
        self._steps: list[dict[str, Any]] = [
            _partition(step)
            if isinstance(step, Compute)
            else {"tensor": step.tensor, "source": step.source.name, "target": step.target.name}
            for step in plan.steps
        ]
        self._declined = [
            {"node": node, "provider": provider, "reason": reason} for (node, provider), reason in plan.declines.items()
        ]
        self._warnings = list(warnings)
        self._bodies = {key: Explanation(body, ()) for key, body in plan.bodies.items()}
        nodes = {node["name"]: node for step in self._steps for node in step.get("nodes", ())}
        for (node, attribute), body in self._bodies.items():
            nodes[node].setdefault("bodies", {})[attribute] = body.to_dict()

    def to_dict(self) -> dict[str, list[Any]]:
        """Partitions and transfers in running order, declined nodes and warnings, as plain data."""
        return copy.deepcopy(
            {
                "partitions": [step for step in self._steps if "provider" in step],
                "transfers": [step for step in self._steps if "tensor" in step],
                "declined": self._declined,
                "warnings": self._warnings,
            }
        )

    def __str__(self) -> str:
        return "\n".join(self._lines())

    __repr__ = __str__

    def _lines(self) -> Iterator[str]:
        partitions = sum("provider" in step for step in self._steps)
        yield f"{_count(partitions, 'partition')}, {_count(len(self._steps) - partitions, 'transfer')}"
        number = 0
        for step in self._steps:
            if "tensor" in step:
                yield f"\nTransfer {step['tensor']}: {step['source']} -> {step['target']}"
                continue
            number += 1
            nodes = step["nodes"]
            yield f"\nPartition {number}: {step['provider']} on {step['device']}, {_count(len(nodes), 'node')}"
            names = defaultdict(list)
            for node in nodes:
                names[node["op_type"]].append(node["name"] + (f" ({node['note']})" if "note" in node else ""))
            for op_type, count in Counter(node["op_type"] for node in nodes).items():
                yield _wrap(f"{op_type}{f' x{count}' if count > 1 else ''}: {', '.join(names[op_type])}")
        if self._declined:
            yield "\nDeclined"
            groups = defaultdict(list)
            for entry in self._declined:
                groups[entry["provider"], entry["reason"]].append(entry["node"])
            for (provider, reason), declined in groups.items():
                yield _wrap(f"{provider} declined {', '.join(declined)}: {reason}")
        for (owner, attribute), body in self._bodies.items():
            yield f"\nIn the {attribute} of {owner}:\n" + textwrap.indent(str(body), "    ")
        if self._warnings:
            yield "\nWarnings"
            yield from map(_wrap, self._warnings)


def _partition(step: Compute) -> dict[str, Any]:
    notes = {node: {"note": claim.note} for claim in step.partition.claims if claim.note for node in claim.nodes}
    nodes = [{"name": node.name, "op_type": node.op_type, **notes.get(node, {})} for node in step.partition.nodes]
    return {"provider": step.member.name, "device": step.member.device.name, "nodes": nodes}


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _wrap(text: str) -> str:
    return textwrap.fill(
        text, 110, initial_indent="  ", subsequent_indent="      ", break_long_words=False, break_on_hyphens=False
    )
