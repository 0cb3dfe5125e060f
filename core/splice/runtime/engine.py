"""Runs a model at one set of input shapes: checks the feeds, picks the plan, and hands out the results."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from splice.contract import HOST, Device
from splice.errors import InvalidArgument
from splice.runtime.feeds import FeedChecker
from splice.runtime.members import blaming
from splice.runtime.plan import PlanRequest
from splice.runtime.ports import Port, Signature, resized_ports
from splice.runtime.results import owned, with_sparse
from splice.runtime.runner import Runner, Services
from splice.runtime.shortcut import Shortcut
from splice.runtime.values import FindDevice
from splice.system.locks import ForkSafeLock
from splice.system.log import Log, Warnings
from splice.system.recent import Recent
from splice.system.wording import listed, shape_text, suggestion

MAX_EXTRA_PLANS = 8


class Engine:
    """Holds the main plan, and asks for another when a run wants inner tensors or overrides an initializer.

    `resized` has the inputs whose shapes are not the model's.
    """

    def __init__(
        self, signature: Signature, services: Services, find_device: FindDevice, log: Log, resized: Mapping[str, Port]
    ) -> None:
        self.signature, self.services, self.resized = signature, services, resized
        self.inputs = {**signature.inputs, **resized}
        self.feeds = FeedChecker(self.inputs, signature.overridable, find_device)
        self.warnings = Warnings(log)
        self._log = log
        self._extra: Recent[tuple[tuple[str, ...], frozenset[str]], Runner] = Recent(MAX_EXTRA_PLANS)
        self._lock = ForkSafeLock()
        self._main = self._runner(signature.outputs, ())
        self.plan = self._main.plan
        self.outputs = self.plan.ports
        self._sparse = [port.name for port in self.outputs if port.type.startswith("sparse")]
        self._shortcut = None if self._sparse else Shortcut.of(self._main, self.inputs)

    def request(self, tensors: Sequence[str], overridden: Iterable[str] = ()) -> PlanRequest:
        """What to ask of the compiler for these tensors, if those initializers are fed too."""
        fed = self.inputs | {name: self.signature.overridable[name] for name in sorted(overridden)}
        return PlanRequest(tuple((name, port.shape) for name, port in fed.items()), tuple(tensors), bool(self.resized))

    def with_shapes(self, shapes: Mapping[str, Sequence[Any]]) -> Engine:
        """Another engine, in which some inputs have new shapes."""
        resized = {**self.resized, **resized_ports(self.inputs, shapes)}
        try:
            engine = Engine(self.signature, self.services, self.feeds.find_device, self._log, resized)
            if engine.plan.conflicts - self.plan.conflicts:  # Inference can be wrong, so a run decides.
                engine._run_on_zeros()
        except (InvalidArgument, MemoryError) as error:
            asked = ", ".join(f"{name!r} as {shape_text(shape)}" for name, shape in shapes.items())
            raise InvalidArgument(f"The model cannot take {asked}, so the session is unchanged. {error}") from None
        return engine

    def run(self, names: Iterable[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        """One result on the host for each name. A node with several outputs gives a list."""
        if self._shortcut and (outputs := self._shortcut.run(names, feeds)) is not None:
            return outputs
        names = [] if names is None else _checked_names(names)
        feeds, devices = self.feeds.check(feeds)
        given: set[int] = set()
        if not names and not devices and len(feeds) == len(self.inputs) and not self._sparse:
            return [owned(result, given) for result in self._main.run(feeds)]
        groups = self._look_up(names)
        results = self._results({name: HOST for group in groups for name in group}, feeds, devices)
        return [owned(results[group[0]] if len(group) == 1 else [results[n] for n in group], given) for group in groups]

    def run_to(self, wanted: Mapping[str, Device], feeds: Mapping[str, Any]) -> list[Any]:
        """Each named tensor, left on the device that is named with it."""
        results = self._results(wanted, *self.feeds.check(feeds))
        given: set[int] = set()
        return [owned(results[name], given) if device == HOST else results[name] for name, device in wanted.items()]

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
                runner = self._extra.get((tensors, overridden), lambda: self._runner(tensors, overridden))
        if not fed and all(device is HOST for device in wanted.values()):
            return with_sparse(dict(zip(tensors, runner.run(feeds), strict=True)), self._sparse)
        schedule = runner.between(fed, [wanted.get(name) for name in tensors])
        results = dict(zip(tensors, schedule.run(feeds), strict=True))
        taken = set(map(id, (*feeds.values(), *schedule.slots)))
        for name, device in wanted.items():
            if device != HOST and id(results[name]) in taken:  # A feed, a weight or another result.
                with blaming(device.name, f"copying {name!r}"):
                    results[name] = device.upload(device.download(results[name]))
            taken.add(id(results[name]))
        return with_sparse(results, self._sparse)

    def _runner(self, tensors: Sequence[str], overridden: Iterable[str]) -> Runner:
        plan = self.services.compiler.compile(self.request(tensors, overridden), self.warnings.add)
        return Runner(plan, self.services, self.warnings.add)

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


def _checked_names(given: Iterable[str]) -> list[str]:
    if isinstance(given, str) and not given:  # onnxruntime takes anything empty for all outputs.
        return []
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping) else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise InvalidArgument(f"output_names must be a list of names, or None for all outputs, but is {given!r:.80}.")
    return names
