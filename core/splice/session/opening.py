"""Put together what an open session holds: its providers, the planner and the engine."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from splice.cache.folder import cache_dir
from splice.contract import HOST
from splice.errors import OutOfMemory
from splice.options import Request, SessionOptions
from splice.ort.terms import entries
from splice.plugins.config import load_config
from splice.plugins.devices import find_device
from splice.plugins.lineup import Lineup, check_restricted_names, line_up
from splice.plugins.registry import Registry, Rewriter
from splice.runtime import budget
from splice.runtime.engine import Engine, Setup
from splice.runtime.ports import resized_ports
from splice.runtime.settings import Settings
from splice.session.model import Model
from splice.session.planner import Planner
from splice.system.garbage import few_collections
from splice.system.imports import imported
from splice.system.log import Log
from splice.system.machine import usable_cores

if TYPE_CHECKING:
    from splice.model.source import Source
    from splice.report.explanation import Explanation

TIMED_RUNS = 5  # For an explanation.

Shapes = Mapping[str, Any]
"""The shapes of the inputs that were resized, by name."""


class Producer(NamedTuple):
    """The node that computes a tensor."""

    node: str
    op_type: str
    reads: Sequence[str]


class Opened(NamedTuple):
    """An open session's state. It is replaced whole, so a run in another thread never sees half a change."""

    lineup: Lineup
    planner: Planner
    engine: Engine
    log: Log

    @property
    def source(self) -> Source:
        return self.planner.model.source()

    @property
    def shapes(self) -> Shapes:
        return {name: port.shape for name, port in self.engine.resized.items()}

    def resized(self, shapes: Shapes) -> Opened:
        opened = self._replace(engine=self.engine.with_shapes(shapes))
        opened.announce()
        return opened

    def announce(self) -> None:
        """Log what preparing the graph found, and for debugging the whole explanation."""
        self.engine.announce()
        if self.log.wants(logging.DEBUG):
            self.log(logging.DEBUG, self.explain())

    def explain(self, title: str = "", feeds: Mapping[str, Any] | None = None) -> Explanation:
        """With feeds, it is the plan for them, and has what each step costs."""
        engine = self.engine.current if feeds is None else self.engine.for_feeds(feeds)
        costs = None if feeds is None else engine.time_steps(feeds, TIMED_RUNS)
        members, report = self.lineup.members, imported("splice.report.explanation")
        devices = [member.device for member in members]
        run = report.Circumstances(devices, costs, engine.choice, engine.awaits_measuring)
        title = title or engine.signature.metadata.graph_name
        return report.Explanation(engine.plan, engine.warnings.listed(), title, [each.name for each in members], run)

    def inner_tensors(self, outputs: Sequence[str] | None = None) -> dict[str, Producer]:
        """The model's tensors that are computed on the way to the outputs, in running order."""
        signature = self.engine.signature
        graph = self.planner.compiler().prepare(self.engine.request(outputs or signature.outputs)).graph
        return {
            str(value.name): Producer(str(node.name), node.op_type, [str(each.name) for each in graph.reads[node]])
            for node in graph.nodes
            for value in node.outputs
            if value.name in signature.tensors
        }

    def save_folded(self, options: SessionOptions) -> None:
        """Save the model with its constants folded. Initializers that a feed may override are left as they are."""
        signature = self.engine.signature
        request = self.engine.request(signature.outputs, signature.overridable if signature.overrides_intended else ())
        source = imported("splice.prepare.export").folded_source(self.planner.compiler().prepare(request))
        imported("splice.model.save").save(
            source, Path(options.optimized_model_filepath), *entries.saved_data(options._entries)
        )


def open_model(
    read: Callable[[], Model],
    options: SessionOptions,
    requests: Sequence[Request],
    shapes: Shapes,
    chores: list[Callable[[], None]],
    portable: bool = False,
) -> Opened:
    """Start the providers, and only then read the model, so that a wrong name is reported at once.

    `chores` gets what is to be called after the next run. `portable` is for `splice compile`.
    """
    registry = registry_of(options)
    lineup = line_up(registry, requests, allows_fallback(options), options._restrictions)
    close: Callable[[], None] = lineup.close
    try:
        settings, log = settings_of(options, portable), Log(options.log_severity_level)
        with few_collections(), budget.limited(settings.memory_limit):
            rewriters = registry.rewriters(options.rewriters, _installed_names(lineup, requests))
            rewriters = [each for each in rewriters if _suits(each, lineup)]
            planner = Planner(read(), settings, lineup, registry, rewriters, chores, log)
            close, signature = planner.closing, planner.signature
            setup = Setup(signature, planner.services(), find_device, log, options.placement == "measured")
            if lineup.left_out:
                names = [member.name for member in lineup.members]
                remark = partial(imported("splice.report.fallback").only_as_last_resort, names, lineup.left_out)
                setup = setup._replace(remark=remark)
            engine = Engine(setup, resized_ports(signature.inputs, shapes))
            planner.model.is_deferred = True
            opened = Opened(lineup, planner, engine, log)
            opened.announce()
            return opened
    except BaseException as error:
        close()
        if isinstance(error, MemoryError) and not isinstance(error, OutOfMemory):
            raise OutOfMemory("The model needs more memory to load than there is. Free some.") from None
        raise


def check_restrictions(options: SessionOptions, requests: Sequence[Request]) -> None:
    if options._restrictions:
        check_restricted_names(registry_of(options), requests, options._restrictions)


def _suits(rewriter: Rewriter, lineup: Lineup) -> bool:
    """A rewriter of the core's own may be only for sessions with a device that takes any shape."""
    if not getattr(rewriter.plugin, "_FOR_DEVICES_ONLY", False):
        return True
    return any(member.device != HOST and not member.static_shapes for member in lineup.members)


def _installed_names(lineup: Lineup, requests: Sequence[Request]) -> list[str]:
    """The providers that came from a plugin, and not as a spec."""
    as_specs = {wanted.name for wanted, _ in requests if not isinstance(wanted, str)}
    return [member.base_name for member in lineup.members if member.base_name not in as_specs]


def registry_of(options: SessionOptions) -> Registry:
    return Registry(load_config(options.plugins_file), options.partitioner)


def allows_fallback(options: SessionOptions) -> bool:
    return bool(options.allow_fallback) and entries.allows_fallback(options._entries)


def settings_of(options: SessionOptions, portable: bool = False) -> Settings:
    return Settings(
        threads=max(int(options.intra_op_num_threads), 0) or usable_cores(),
        bind_threads=bool(options.bind_threads),
        optimization_level=int(options.graph_optimization_level),
        arena=bool(options.enable_cpu_mem_arena),
        memory_limit=int(options.memory_limit or 0) or None,
        cache_dir=cache_dir(options.cache_dir),
        portable=portable,
    )
