"""Runs a model at one set of input shapes: checks the feeds, picks the plan, and hands out the results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from splice.contract import HOST, Device
from splice.errors import InvalidArgument
from splice.runtime.feeds import FeedChecker
from splice.runtime.overwriting import Shared
from splice.runtime.plan import Choice, Plan, PlanRequest
from splice.runtime.ports import Port, Signature, resized_ports
from splice.runtime.results import copied_on, owned, with_sparse
from splice.runtime.runner import Runner, Schedule, Services
from splice.runtime.shortcut import Shortcut
from splice.runtime.timing import StepCost, step_costs
from splice.runtime.values import DeviceValue, FindDevice
from splice.system.imports import imported
from splice.system.locks import ForkSafeLock
from splice.system.log import HeldWarnings, Log, Warnings
from splice.system.recent import Recent
from splice.system.wording import listed, shape_text, suggestion

MAX_EXTRA_PLANS = 8
MAX_SHAPE_PLANS = 8

Shapes = tuple[tuple[int, ...], ...]


class Setup(NamedTuple):
    """What all the engines of one line-up share."""

    signature: Signature
    services: Services
    find_device: FindDevice
    log: Log
    measured: bool = False
    """Whether the first run chooses the placement."""
    remark: Callable[[Plan], str | None] | None = None
    """Gives a warning about a plan, beside its own."""


class Engine:
    """Holds the main plan, and asks for another when a run wants inner tensors or overrides an initializer.

    `resized` has the inputs whose shapes are not the model's. If a provider needs fixed shapes and some are open, the
    main plan is only an outline, and each run goes to an engine for its shapes.
    """

    def __init__(self, setup: Setup, resized: Mapping[str, Port], warnings: Warnings | None = None) -> None:
        self._setup, self.signature, self.services, self.resized = setup, setup.signature, setup.services, resized
        self.inputs = {**self.signature.inputs, **resized}
        self.feeds = FeedChecker(self.inputs, self.signature.overridable, setup.find_device)
        self.warnings = warnings or Warnings(setup.log)
        self._extra: Recent[PlanRequest, Runner] = Recent(MAX_EXTRA_PLANS)
        self._lock, self._compiling = ForkSafeLock(), ForkSafeLock()
        needs_fixed = any(member.static_shapes for member in self.services.members)
        self._open = [port for port in self.inputs.values() if needs_fixed and port.is_open()]
        self._fixed: Recent[Shapes, Engine] = Recent(MAX_SHAPE_PLANS)
        self._latest: Engine | None = None
        self.choice: Choice | None = None
        if setup.measured and not self._open:
            self.choice = self.services.compiler.stored_choice(self.request(self.signature.outputs))
        self.awaits_measuring = setup.measured and not self._open and self.choice is None
        main = self._runner(
            replace(self.request(self.signature.outputs), outline=bool(self._open)), self.awaits_measuring
        )
        self.outputs = main.plan.ports
        self._sparse = [port.name for port in self.outputs if port.type.startswith("sparse")]
        self._adopt(main)

    @property
    def current(self) -> Engine:
        """The engine for the shapes that came last. Without such engines, or before the first, it is this one."""
        return self._latest or self

    def request(self, tensors: Sequence[str], overridden: Iterable[str] = ()) -> PlanRequest:
        """What to ask of the compiler for these tensors, if those initializers are fed too."""
        fed = self.inputs | {name: self.signature.overridable[name] for name in sorted(overridden)}
        shapes = tuple((name, port.shape) for name, port in fed.items())
        withheld = self.choice.withheld if self.choice else ()
        return PlanRequest(shapes, tuple(tensors), bool(self.resized), withheld=withheld)

    def announce(self) -> None:
        """Log what there is to warn of in the main plan."""
        remark = self._setup.remark and self._setup.remark(self.plan)
        for warning in filter(None, (*self.plan.warnings, remark)):
            self.warnings.add(warning)

    def with_shapes(self, shapes: Mapping[str, Sequence[Any]]) -> Engine:
        """Another engine, in which some inputs have new shapes."""
        resized = {**self.resized, **resized_ports(self.inputs, shapes)}
        try:
            engine = Engine(self._setup, resized)
            if engine.plan.conflicts - self.plan.conflicts:  # Inference can be wrong, so a run decides.
                engine._run_on_zeros()
        except (InvalidArgument, MemoryError) as error:
            asked = ", ".join(f"{name!r} as {shape_text(shape)}" for name, shape in shapes.items())
            raise InvalidArgument(f"The model cannot take {asked}, so the session is unchanged. {error}") from None
        return engine

    def for_feeds(self, feeds: Mapping[str, Any]) -> Engine:
        """The engine that runs these feeds."""
        if not self._open:
            return self
        checked, _ = self.feeds.check(feeds)
        shapes = tuple(_shape_of(feeds[port.name], checked[port.name]) for port in self._open)
        engine = self._kept_for(shapes)
        if engine is None:
            with self._compiling:  # Runs with shapes that are known go on meanwhile.
                engine = self._kept_for(shapes) or self._fixed_at(shapes)
                with self._lock:
                    self._fixed.put(shapes, engine)
        self._latest = engine
        return engine

    def run(self, names: Iterable[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        """One result on the host for each name. A node with several outputs gives a list."""
        if self._shortcut and (outputs := self._shortcut.run(names, feeds)) is not None:
            return outputs
        if self._open:
            return self.for_feeds(feeds).run(names, feeds)
        names = [] if names is None else _checked_names(names)
        feeds, devices = self.feeds.check(feeds)
        given: set[int] = set()
        if not (names or self._sparse or self.awaits_measuring) and len(feeds) == len(self.inputs):
            main = self._main
            run = main.between(devices, [HOST] * len(main.plan.outputs)).run if devices else main.run
            return [owned(result, given) for result in run(feeds)]
        groups = self._look_up(names)
        results = self._results({name: HOST for group in groups for name in group}, feeds, devices)
        return [owned(results[group[0]] if len(group) == 1 else [results[n] for n in group], given) for group in groups]

    def run_to(self, wanted: Mapping[str, Device], feeds: Mapping[str, Any]) -> list[Any]:
        """Each named tensor, left on the device that is named with it."""
        results = self.for_feeds(feeds)._results(wanted, *self.feeds.check(feeds))
        given: set[int] = set()
        return [owned(results[name], given) if device == HOST else results[name] for name, device in wanted.items()]

    def schedule(self, fed: Mapping[str, Device], wanted: Mapping[str, Device], shared: Shared) -> Schedule | None:
        """The main plan's steps for tensors on these devices. They may overwrite the shared feeds.

        None if that plan does not serve.
        """
        if self._open or self._sparse or self.awaits_measuring or not wanted.keys() <= set(self.plan.outputs):
            return None
        return self._main.between(fed, [wanted.get(name) for name in self.plan.outputs], shared)

    def time_steps(self, feeds: Mapping[str, Any], runs: int) -> list[StepCost]:
        """What each step of the main plan costs, from these feeds on the host."""
        on_host = self._on_host(*self.feeds.check(feeds))
        self.run(None, on_host)
        return step_costs(partial(self._main.run, on_host), runs)

    def check_tensor_name(self, name: str) -> None:
        """Raise unless the name is that of one tensor."""
        (tensors,) = self._look_up(_checked_names([name]))
        if list(tensors) != [name]:
            raise InvalidArgument(f"{name!r} is a node. Bind one of its outputs: {listed(tensors)}.")

    def _results(self, wanted: Mapping[str, Device], feeds: dict[str, Any], fed: dict[str, Device]) -> dict[str, Any]:
        tensors, runner = self.signature.outputs, self._main
        overridden = frozenset(feeds.keys() - self.inputs.keys())
        if overridden or not wanted.keys() <= set(tensors):
            tensors = tuple(sorted(wanted))
            with self._lock:
                request = self.request(tensors, overridden)
                runner = self._extra.get(request, partial(self._runner, request))
        elif self.awaits_measuring:
            runner = self._measure(self._on_host(feeds, fed))
        if not fed and all(device is HOST for device in wanted.values()):
            return with_sparse(dict(zip(tensors, runner.run(feeds), strict=True)), self._sparse)
        schedule = runner.between(fed, [wanted.get(name) for name in tensors])
        results = dict(zip(tensors, schedule.run(feeds), strict=True))
        taken = set(map(id, feeds.values()))
        for name, device in wanted.items():
            if device != HOST and (id(results[name]) in taken or id(results[name]) in schedule.constant_ids):
                results[name] = copied_on(device, name, results[name])
            taken.add(id(results[name]))
        return with_sparse(results, self._sparse)

    def _runner(self, request: PlanRequest, on_trial: bool = False) -> Runner:
        warn = HeldWarnings() if on_trial else self.warnings.add
        return Runner(self.services.compiler.compile(request, warn), self.services, warn)

    def _adopt(self, main: Runner) -> None:
        self._main, self.plan = main, main.plan
        self._shortcut = None if self._sparse or self.awaits_measuring else Shortcut.of(main, self.inputs)

    def _kept_for(self, shapes: Shapes) -> Engine | None:
        with self._lock:
            return self._fixed.find(shapes)

    def _fixed_at(self, shapes: Shapes) -> Engine:
        fixed = {port.name: replace(port, shape=shape) for port, shape in zip(self._open, shapes, strict=True)}
        engine = Engine(self._setup, {**self.resized, **fixed}, self.warnings)
        engine.announce()
        if len(self._fixed) == MAX_SHAPE_PLANS:
            self.warnings.add(
                f"Feeds have come in more than {MAX_SHAPE_PLANS} sets of shapes. A provider needs a plan for each, and "
                f"only that many are kept. Pad the feeds to a few sizes."
            )
        return engine

    def _measure(self, feeds: Mapping[str, Any]) -> Runner:
        with self._lock:
            if self.awaits_measuring:
                request, race = self.request(self.signature.outputs), imported("splice.runtime.race")
                main, self.choice = race.fastest(self._main, self.services, feeds)
                assert self.choice
                main.warn.release(self.warnings)
                self.services.compiler.store_choice(request, self.choice)
                self.awaits_measuring = False
                self._adopt(main)
                self.announce()
        return self._main

    def _on_host(self, feeds: Mapping[str, Any], devices: Mapping[str, Device]) -> dict[str, Any]:
        """The checked feeds of the model's inputs, without any that override an initializer."""
        return {
            name: DeviceValue(feeds[name], devices[name]).numpy() if name in devices else feeds[name]
            for name in self.inputs
        }

    def _run_on_zeros(self) -> None:
        feeds = {
            name: np.zeros([dim if isinstance(dim, int) else 1 for dim in port.shape or ()], port.dtype)
            for name, port in self.inputs.items()
        }
        self.run(None, feeds)

    def _look_up(self, names: Sequence[str]) -> list[Sequence[str]]:
        """The tensors that each name stands for. No names mean the model's outputs."""
        known, outputs = self.signature.tensors, self.signature.outputs
        for name in names:
            if name not in known:
                raise InvalidArgument(
                    f"The model has no output, tensor or node {name!r}.{suggestion(name, known)} "
                    f"Its outputs are {listed(outputs)}."
                )
        return [known[name] for name in names or outputs]


def _shape_of(feed: Any, checked: Any) -> tuple[int, ...]:
    """A device's own tensor may not know its shape."""
    return tuple(feed.shape() if isinstance(feed, DeviceValue) and feed._device != HOST else checked.shape)


def _checked_names(given: Iterable[str]) -> list[str]:
    if isinstance(given, str) and not given:  # onnxruntime takes anything empty for all outputs.
        return []
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping) else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise InvalidArgument(f"output_names must be a list of names, or None for all outputs, but is {given!r:.80}.")
    return names
