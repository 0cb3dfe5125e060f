"""What `explain()` returns."""

from __future__ import annotations

import copy
import html
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from splice.contract import Device
from splice.report.fallback import expected_to_dominate
from splice.report.page import render
from splice.runtime.plan import Choice, Plan, PlannedPartition
from splice.runtime.wiring import Move, Notice, Wiring
from splice.system.wording import size_text


class Circumstances(NamedTuple):
    """What a session knows of how its plan runs."""

    devices: Sequence[Device] = ()
    costs: Sequence[tuple[float, int]] | None = None
    """The seconds and the bytes of each step, if they were just measured."""
    choice: Choice | None = None
    awaits_measuring: bool = False


class Explanation:
    """Which node runs where and why. Print it, show it in a notebook, or take `to_dict()` or `to_html()`."""

    def __init__(
        self,
        plan: Plan,
        warnings: Sequence[str],
        title: str = "",
        providers: Sequence[str] = (),
        circumstances: Circumstances = Circumstances(),  # noqa: B008  It is a tuple.
    ) -> None:
        self._title, self._providers = title, list(providers)
        self._wiring = _edges(plan)
        self._steps = _steps(plan, circumstances)
        self._placement = _placement(plan, circumstances)
        self._declined = [
            {"node": node, "provider": provider, "reason": reason} for (node, provider), reason in plan.declines.items()
        ]
        self._warnings = list(warnings)
        if remark := expected_to_dominate(plan, providers):
            self._warnings.append(remark)
        self._bodies = {
            key: Explanation(body, (), circumstances=Circumstances(circumstances.devices))
            for key, body in plan.bodies.items()
        }
        nodes = {node["name"]: node for step in self._steps for node in step.get("nodes", ())}
        for (node, attribute), body in self._bodies.items():
            nodes[node].setdefault("bodies", {})[attribute] = body.to_dict()

    def to_dict(self) -> dict[str, list[Any]]:
        """Partitions and transfers in running order, declined nodes and warnings, as plain data.

        Steps that were timed have `seconds`, and transfers then `bytes`. `placement` has lines on how it was chosen, if
        not by the providers' order alone.
        """
        plain: dict[str, list[Any]] = {
            "partitions": [step for step in self._steps if "provider" in step],
            "transfers": [step for step in self._steps if "tensor" in step],
            "declined": self._declined,
            "warnings": self._warnings,
        }
        return copy.deepcopy(plain | {"placement": self._placement} if self._placement else plain)

    def to_html(self) -> str:
        """One page, which needs no network, with the graph coloured by provider."""
        about = {"title": self._title, "providers": self._providers}
        return render(about | {"warnings": self._warnings, "placement": self._placement} | self._drawn())

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts" style="width: 100%; height: 640px; border: 1px solid #ccc"'
        return f'<div><iframe {frame} srcdoc="{html.escape(self.to_html())}"></iframe></div>'

    def _drawn(self) -> dict[str, Any]:
        """What the page draws of this graph and its bodies."""
        wiring = dict(self._wiring)
        edges = wiring.pop("nodes")
        declined = defaultdict(list)
        bodies: dict[str, dict[str, Any]] = defaultdict(dict)
        for entry in self._declined:
            declined[entry["node"]].append((entry["provider"], entry["reason"]))
        for (owner, attribute), body in self._bodies.items():
            bodies[owner][attribute] = body._drawn()

        def node(plain: dict[str, Any]) -> dict[str, Any]:
            name = plain["name"]
            return plain | edges[name] | {"declined": declined[name], "bodies": bodies[name]}

        steps = [step | {"nodes": list(map(node, step["nodes"]))} if "nodes" in step else step for step in self._steps]
        return wiring | {"steps": steps}

    def __str__(self) -> str:
        return "\n".join(self._lines())

    __repr__ = __str__

    def _lines(self) -> Iterator[str]:
        partitions = sum("provider" in step for step in self._steps)
        yield f"{_count(partitions, 'partition')}, {_count(len(self._steps) - partitions, 'transfer')}"
        yield from map(_wrap, self._placement)
        number = 0
        for step in self._steps:
            if "tensor" in step:
                yield f"\nTransfer {step['tensor']}: {step['source']} -> {step['target']}{_cost_text(step)}"
                continue
            number += 1
            nodes = step["nodes"]
            where = f"{step['provider']} on {step['device']}" + (
                f" in {step['precision']}" if "precision" in step else ""
            )
            yield f"\nPartition {number}: {where}, {_count(len(nodes), 'node')}{_cost_text(step)}"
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


def _steps(plan: Plan, circumstances: Circumstances) -> list[dict[str, Any]]:
    actions = [step.action for step in Wiring(plan, devices=circumstances.devices).steps]
    steps = [
        action._asdict() if isinstance(action, Move) else _partition(plan.partitions[action])
        for action in actions
        if not isinstance(action, Notice)
    ]
    costs = circumstances.costs or (circumstances.choice.steps if circumstances.choice else ())
    if len(costs) == len(steps):
        for step, (seconds, size) in zip(steps, costs, strict=True):
            step.update({"seconds": seconds, "bytes": size} if "tensor" in step else {"seconds": seconds})
    return steps


def _placement(plan: Plan, circumstances: Circumstances) -> list[str]:
    if plan.request.outline:
        return [
            "A provider needs fixed shapes, so the nodes are placed when feeds arrive. Explain after a run or a "
            "resize, or give explain the feeds."
        ]
    if circumstances.awaits_measuring:
        return ["The placement is in the order given, until the first run has measured it."]
    if circumstances.choice is None:
        return []
    kept, *others = (
        f"{name}, {'which failed' if seconds is None else _time_text(seconds)}"
        for name, seconds in circumstances.choice.candidates
    )
    return [f"The placement was measured. Kept: {kept}.", *(f"Also tried: {each}." for each in others)]


def _cost_text(step: dict[str, Any]) -> str:
    size = f", {size_text(step['bytes'])}" if "bytes" in step else ""
    return f"{size}, {_time_text(step['seconds'])}" if "seconds" in step else ""


def _time_text(seconds: float) -> str:
    return f"{seconds * 1e3:.3f} ms"


def _partition(partition: PlannedPartition) -> dict[str, Any]:
    nodes = [
        {"name": node.name, "op_type": node.op_type} | ({"note": node.note} if node.note else {})
        for node in partition.nodes
    ]
    precision = {"precision": partition.precision} if partition.precision else {}
    return {"provider": partition.provider, "device": partition.device, **precision, "nodes": nodes}


def _edges(plan: Plan) -> dict[str, Any]:
    """What the drawing needs beyond `to_dict`. The plan itself is not kept, since its kernels hold the weights."""
    nodes = {
        node.name: {"reads": list(node.reads), "writes": list(node.writes)}
        for partition in plan.partitions
        for node in partition.nodes
    }
    return {"inputs": list(plan.inputs), "outputs": list(plan.outputs), "nodes": nodes, "types": dict(plan.types)}


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _wrap(text: str) -> str:
    return textwrap.fill(
        text, 110, initial_indent="  ", subsequent_indent="      ", break_long_words=False, break_on_hyphens=False
    )
