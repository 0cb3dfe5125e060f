"""A model with its providers and one set of input shapes: all that an open session holds."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from splice.contract import HOST, Device
from splice.errors import InvalidArgument
from splice.explanation import Explanation
from splice.log import Log
from splice.model.load import Source
from splice.model.names import node_names
from splice.model.prepare import Prepared, Preparer
from splice.model.uploads import Uploads
from splice.plan.compiler import Compiler
from splice.plan.place import Partitioner
from splice.plan.steps import Plan, owned
from splice.plugins.lineup import Member, blaming
from splice.signature import Port, check_feeds, declared_port, inferred_port, no_such_input, resized_port
from splice.values import OrtValue
from splice.wording import listed, shape_text, suggestion

MOST_EXTRA_PLANS = 8


@dataclass(frozen=True)
class Parts:
    """What stays the same when a session is resized."""

    source: Source
    members: Sequence[Member]
    preparer: Preparer
    partitioner: Partitioner
    log: Log
    uploads: Uploads = field(default_factory=Uploads)


@dataclass(frozen=True)
class Maker:
    node: str
    op_type: str
    reads: Sequence[str]


class Engine:
    """Holds the main plan, and makes another when a run asks for inner tensors or overrides an initializer."""

    def __init__(self, parts: Parts, shapes: Mapping[str, Port], before: Engine | None = None) -> None:
        self.parts = parts
        self._resized = shapes
        graph, weights = parts.source.skeleton.graph, parts.source.weights
        ports = {info.name: declared_port(info) for info in graph.input} | dict(shapes)
        self.inputs = {name: port for name, port in ports.items() if name not in weights}
        self._overridable = {name: port for name, port in ports.items() if name in weights}
        self._warnings: dict[str, None] = {}
        # Not a method: plans keep it, and a cycle through them would outlive the session's last reference.
        self._warn = partial(_warn, self._warnings, parts.log)
        self._extra_plans: dict[tuple[tuple[str, ...], frozenset[str]], Plan] = {}
        self._lock = threading.Lock()
        self._output_names = tuple(info.name for info in graph.output)

        # What a name given to `run` stands for. A tensor's name wins over a node's.
        made = [[name for name in node.output if name] for node in graph.node]
        self._meanings = dict(zip(node_names(graph.node), made, strict=True))
        self._meanings.update((name, [name]) for names in (ports, weights, *made) for name in names)

        prepared = self._prepare(self._output_names, frozenset())
        self._conflicts = prepared.conflicts
        self.outputs = [
            inferred_port(declared_port(info), value, bool(shapes))
            for info, value in zip(graph.output, prepared.graph.outputs, strict=True)
        ]
        self._plan = self._build(prepared)
        if before and self._conflicts - before._conflicts:
            self._rehearse()
        for warning in prepared.warnings:
            self._warn(warning)
        parts.log(logging.DEBUG, self.explain())

    def resized(self, shapes: Mapping[str, Sequence[Any]]) -> Engine:
        if not isinstance(shapes, Mapping):
            raise InvalidArgument(f"resize takes a dict from input name to shape, but got {type(shapes).__name__}.")
        for name in shapes.keys() - self.inputs.keys():
            raise no_such_input(name, self.inputs)
        ports = {name: resized_port(self.inputs[name], shape) for name, shape in shapes.items()}
        try:
            return Engine(self.parts, {**self._resized, **ports}, self)
        except (InvalidArgument, MemoryError) as error:
            asked = ", ".join(f"{name!r} as {shape_text(shape)}" for name, shape in shapes.items())
            raise InvalidArgument(f"The model cannot take {asked}, so the session is unchanged. {error}") from None

    def explain(self) -> Explanation:
        return Explanation(self._plan, list(self._warnings))

    def run(self, names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        feeds, sides = check_feeds(feeds, self.inputs, self._overridable)
        given: set[int] = set()
        if names is None and not sides and len(feeds) == len(self.inputs):
            return [owned(result, given) for result in self._plan.run(feeds)]
        groups = self._look_up([] if names is None else names)
        results = self._results({name: HOST for group in groups for name in group}, feeds, sides)
        return [owned(results[group[0]] if len(group) == 1 else [results[n] for n in group], given) for group in groups]

    def run_to(self, devices: Mapping[str, Device], feeds: Mapping[str, Any]) -> list[OrtValue]:
        """Leave each named tensor on its device."""
        feeds, sides = check_feeds(feeds, self.inputs, self._overridable)
        results, given = self._results(devices, feeds, sides), set[int]()
        types = {port.name: port.dtype for port in self.outputs}
        return [
            OrtValue(owned(results[name], given))
            if device == HOST
            else OrtValue(results[name], device, types.get(name))
            for name, device in devices.items()
        ]

    def check_feed(self, name: str, feed: Any) -> None:
        ports = self.inputs | self._overridable
        if name not in ports:
            raise no_such_input(name, self.inputs)
        check_feeds({name: feed}, {}, ports)

    def check_tensor_name(self, name: str) -> None:
        if self._look_up([name]) != [[name]]:
            raise InvalidArgument(f"{name!r} is a node. Bind one of its outputs: {listed(self._meanings[name])}.")

    def inner_tensors(self, outputs: Sequence[str] | None = None) -> dict[str, Maker]:
        """Those that are computed on the way to the outputs, in running order."""
        graph = self._prepare(outputs or self._output_names, frozenset()).graph
        makers = {
            str(value.name): Maker(str(node.name), node.op_type, [str(each.name) for each in graph.reads[node]])
            for node in graph.nodes
            for value in node.outputs
        }
        return {name: maker for name, maker in makers.items() if name in self._meanings}

    def _results(self, wanted: Mapping[str, Device], feeds: dict[str, Any], sides: dict[str, Device]) -> dict[str, Any]:
        tensors, plan = self._output_names, self._plan
        overridden = frozenset(feeds.keys() - self.inputs.keys())
        if overridden or not wanted.keys() <= set(tensors):
            tensors = tuple(sorted(wanted))
            plan = self._extra_plan(tensors, overridden)
        if not sides and all(device is HOST for device in wanted.values()):
            return dict(zip(tensors, plan.run(feeds), strict=True))
        assert plan.rewired
        plan = plan.rewired(tuple(sides.items()), tuple(wanted.get(name) for name in tensors))
        results = dict(zip(tensors, plan.run(feeds), strict=True))
        taken = set(map(id, (*feeds.values(), *plan.slots)))
        for name, device in wanted.items():
            if device != HOST and id(results[name]) in taken:  # A feed, a weight or another result.
                with blaming(device.name, f"copying {name!r}"):
                    results[name] = device.upload(device.download(results[name]))
            taken.add(id(results[name]))
        return results

    def _rehearse(self) -> None:
        """Inference objects to the new shapes. It can be wrong, so a run on zeros decides."""
        feeds = {
            name: np.zeros([dim if isinstance(dim, int) else 1 for dim in port.shape or ()], port.dtype)
            for name, port in self.inputs.items()
        }
        self.run(None, feeds)

    def _look_up(self, names: Sequence[str]) -> list[list[str]]:
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise InvalidArgument(
                f"output_names must be a list of names, or None for all outputs, but is {names!r:.80}."
            )
        for name in names:
            if name not in self._meanings:
                raise InvalidArgument(
                    f"The model has no output, tensor or node {name!r}.{suggestion(name, self._meanings)} "
                    f"Its outputs are {listed(self._output_names)}."
                )
        return [self._meanings[name] for name in names or self._output_names]

    def _extra_plan(self, tensors: tuple[str, ...], overridden: frozenset[str]) -> Plan:
        with self._lock:
            key = tensors, overridden
            plan = self._extra_plans.pop(key, None) or self._build(self._prepare(tensors, overridden))
            self._extra_plans[key] = plan
            if len(self._extra_plans) > MOST_EXTRA_PLANS:
                del self._extra_plans[next(iter(self._extra_plans))]
            return plan

    def _prepare(self, tensors: Sequence[str], overridden: frozenset[str]) -> Prepared:
        fed = self.inputs | {name: self._overridable[name] for name in overridden}
        shapes = {name: port.shape for name, port in fed.items()}
        return self.parts.preparer.prepare(self.parts.source, shapes, tensors, resized=bool(self._resized))

    def _build(self, prepared: Prepared) -> Plan:
        start = time.perf_counter()
        parts = self.parts
        plan = Compiler(parts.preparer, parts.members, parts.partitioner, self._warn, parts.uploads).plan(prepared)
        nodes, seconds = len(prepared.graph.nodes), time.perf_counter() - start
        self.parts.log(logging.INFO, f"Compiled {nodes} nodes into {len(plan.steps)} steps in {seconds:.2f} s.")
        return plan


def _warn(warnings: dict[str, None], log: Log, warning: str) -> None:
    if warning not in warnings:
        warnings[warning] = None
        log(logging.WARNING, warning)
