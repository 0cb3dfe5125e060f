"""A model with its providers and one set of input shapes: all that an open session holds."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from splice.contract import HOST, Device
from splice.errors import InvalidArgument, OutOfMemory
from splice.model.load import Source
from splice.model.names import node_names
from splice.options import Request, SessionOptions
from splice.ort.terms.entries import NO_CPU_FALLBACK
from splice.plan.compiler import Compiler, wanted_whole
from splice.plan.place import Partitioner
from splice.plugins.aliases import Lineup, line_up
from splice.plugins.config import built_in, load_config
from splice.plugins.lineup import Member, blaming, close_all, start
from splice.plugins.registry import FALLBACK, Registry
from splice.prepare.context import Settings
from splice.prepare.pipeline import Prepared, Preparer
from splice.report.explanation import Explanation
from splice.runtime import budget
from splice.runtime.feeds import Port, check_feeds, declared_port, inferred_port, no_such_input, resized_port
from splice.runtime.steps import Plan, owned
from splice.runtime.uploads import Uploads
from splice.session.values import OrtValue
from splice.system.locks import Lock
from splice.system.log import Log
from splice.system.machine import usable_cores
from splice.system.memory import few_collections
from splice.system.wording import listed, shape_text, suggestion

MAX_EXTRA_PLANS = 8


@dataclass(frozen=True)
class Parts:
    """What stays the same when a session is resized."""

    source: Source
    members: Sequence[Member]
    named: Mapping[str, Mapping[str, Any]]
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
        self.shapes = shapes
        graph, weights = parts.source.skeleton.graph, parts.source.weights
        ports = {info.name: declared_port(info) for info in graph.input} | dict(shapes)
        self.inputs = {name: port for name, port in ports.items() if name not in weights}
        self.overridable = {name: port for name, port in ports.items() if name in weights}
        self._warnings: dict[str, None] = {}
        # Not a method: plans keep it, and a cycle through them would outlive the session's last reference.
        self._warn = partial(_warn, self._warnings, parts.log)
        self._extra_plans: dict[tuple[tuple[str, ...], frozenset[str]], Plan] = {}
        self._lock = Lock()
        self._output_names = tuple(info.name for info in graph.output)

        # What a name given to `run` stands for. A tensor's name wins over a node's.
        made = [[name for name in node.output if name] for node in graph.node]
        self._meanings = dict(zip(node_names(graph.node), made, strict=True))
        self._meanings.update((name, [name]) for names in (ports, weights, *made) for name in names)

        prepared = self._prepare(self._output_names, frozenset())
        self._conflicts = prepared.conflicts
        self.outputs = [
            inferred_port(declared_port(info), value, bool(shapes), self.inputs.values())
            for info, value in zip(graph.output, prepared.graph.outputs, strict=True)
        ]
        self._plan = self._build(prepared)
        if before and self._conflicts - before._conflicts:
            self._rehearse()
        for warning in prepared.warnings:
            self._warn(warning)
        if parts.log.wants(logging.DEBUG):
            parts.log(logging.DEBUG, self.explain())

    def resized(self, shapes: Mapping[str, Sequence[Any]]) -> Engine:
        if not isinstance(shapes, Mapping):
            raise InvalidArgument(f"resize takes a dict from input name to shape, but got {type(shapes).__name__}.")
        for name in shapes.keys() - self.inputs.keys():
            raise no_such_input(name, self.inputs)
        ports = {name: resized_port(self.inputs[name], shape) for name, shape in shapes.items()}
        try:
            return Engine(self.parts, {**self.shapes, **ports}, self)
        except (InvalidArgument, MemoryError) as error:
            asked = ", ".join(f"{name!r} as {shape_text(shape)}" for name, shape in shapes.items())
            raise InvalidArgument(f"The model cannot take {asked}, so the session is unchanged. {error}") from None

    def explain(self, title: str = "") -> Explanation:
        providers = [member.name for member in self.parts.members]
        return Explanation(self._plan, list(self._warnings), title or self.parts.source.skeleton.graph.name, providers)

    def folded(self) -> Prepared:
        """With the initializers that a feed may override left as they are."""
        overridable = self.overridable if self.parts.source.skeleton.ir_version > 3 else ()
        return self._prepare(self._output_names, frozenset(overridable))

    def run(self, names: Iterable[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        names = [] if names is None else _names(names)
        feeds, sides = check_feeds(feeds, self.inputs, self.overridable)
        given: set[int] = set()
        if not names and not sides and len(feeds) == len(self.inputs):
            return [owned(result, given) for result in self._plan.run(feeds)]
        groups = self._look_up(names)
        results = self._results({name: HOST for group in groups for name in group}, feeds, sides)
        return [owned(results[group[0]] if len(group) == 1 else [results[n] for n in group], given) for group in groups]

    def run_to(self, devices: Mapping[str, Device], feeds: Mapping[str, Any]) -> list[OrtValue]:
        """Leave each named tensor on its device."""
        feeds, sides = check_feeds(feeds, self.inputs, self.overridable)
        results, given = self._results(devices, feeds, sides), set[int]()
        types = {port.name: port.dtype for port in self.outputs}
        return [
            OrtValue(owned(results[name], given))
            if device == HOST
            else OrtValue(results[name], device, types.get(name))
            for name, device in devices.items()
        ]

    def check_feed(self, name: str, feed: Any) -> None:
        ports = self.inputs | self.overridable
        if name not in ports:
            raise no_such_input(name, self.inputs)
        check_feeds({name: feed}, {}, ports)

    def check_tensor_name(self, name: str) -> None:
        if self._look_up(_names([name])) != [[name]]:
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
            if len(self._extra_plans) > MAX_EXTRA_PLANS:
                del self._extra_plans[next(iter(self._extra_plans))]
            return plan

    def _prepare(self, tensors: Sequence[str], overridden: frozenset[str]) -> Prepared:
        fed = self.inputs | {name: self.overridable[name] for name in overridden}
        shapes = {name: port.shape for name, port in fed.items()}
        return self.parts.preparer.prepare(self.parts.source, shapes, tensors, resized=bool(self.shapes))

    def _build(self, prepared: Prepared) -> Plan:
        began = time.perf_counter()
        parts = self.parts
        plan = Compiler(parts.preparer, parts.members, parts.partitioner, self._warn, parts.uploads).plan(prepared)
        nodes, seconds = len(prepared.graph.nodes), time.perf_counter() - began
        self.parts.log(logging.INFO, f"Compiled {nodes} nodes into {len(plan.steps)} steps in {seconds:.2f} s.")
        return plan


def start_providers(options: SessionOptions, requests: Sequence[Request]) -> tuple[Lineup, Partitioner]:
    registry = Registry(load_config(options.plugins_file), options.partitioner)
    allow_fallback = options.allow_fallback and options._entries.get(NO_CPU_FALLBACK) != "1"
    return line_up(registry, requests, allow_fallback), registry.partition


def make_preparer(options: SessionOptions, members: Sequence[Member]) -> Preparer:
    settings = Settings(
        max(int(options.intra_op_num_threads), 0) or usable_cores(),
        bool(options.bind_threads),
        int(options.graph_optimization_level),
        bool(options.enable_cpu_mem_arena),
        memory_limit=options.memory_limit or None,
    )
    return Preparer(settings, start(Registry(built_in()).find(FALLBACK), {}).provider, partial(wanted_whole, members))


def open_engine(
    source: Callable[[], Source], options: SessionOptions, requests: Sequence[Request], shapes: Mapping[str, Port]
) -> Engine:
    """Start the providers, and only then load the model, so that a wrong name is reported at once."""
    lineup, partitioner = start_providers(options, requests)
    try:
        preparer, log = make_preparer(options, lineup.members), Log(options.log_severity_level)
        with few_collections(), budget.limited(preparer.settings.memory_limit):
            return Engine(Parts(source(), lineup.members, lineup.named, preparer, partitioner, log), shapes)
    except BaseException as error:
        close_all(lineup.members)
        if isinstance(error, MemoryError) and not isinstance(error, OutOfMemory):
            raise OutOfMemory("The model needs more memory to load than there is. Free some.") from None
        raise


def _names(given: Iterable[str]) -> list[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping) else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise InvalidArgument(f"output_names must be a list of names, or None for all outputs, but is {given!r:.80}.")
    return names


def _warn(warnings: dict[str, None], log: Log, warning: str) -> None:
    if warning not in warnings:
        warnings[warning] = None
        log(logging.WARNING, warning)
