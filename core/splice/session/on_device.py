"""Runs with tensors that are bound on a device, some of which may be both an input and an output."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Mapping
from operator import is_
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from splice.contract import HOST, Device
from splice.runtime.engine import Engine
from splice.runtime.feeds import FeedChecker
from splice.runtime.overwriting import Shared
from splice.runtime.results import copied_on, owned
from splice.runtime.runner import Schedule
from splice.session.values import OrtValue, write_output


class _Output(NamedTuple):
    name: str
    place: int
    """Among the bound outputs."""
    position: int
    """Among the plan's."""
    device: Device
    on_host: bool
    dtype: np.dtype[Any] | None
    target: OrtValue | None


class OnDevice:
    """What is worked out once for as long as the outputs' bindings stay, and those of the inputs that they share.

    A buffer is a tensor on a device that is bound as one input and one output. A run checks only the other feeds, and
    does nothing for a buffer that its kernel has written. The engine is held only weakly, so that a closed session's
    kernels go.
    """

    def __init__(self, engine: Engine, inputs: Mapping[str, Any], outputs: Mapping[str, Device | OrtValue]) -> None:
        self._engine, self._plan = weakref.ref(engine), weakref.ref(engine.plan)
        targets = {name: to for name, to in outputs.items() if lies_on_device(to)}
        self._target_ids = {id(target._tensor) for target in targets.values()}
        self._shared = shared = _pairs(engine, inputs, targets)
        for name, _ in shared:
            engine.feeds.check_one(name, inputs[name])  # The session may have been resized since it was bound.
        self._buffers = {name: inputs[name]._tensor for name, _ in shared}
        self._homes = {name: inputs[name]._device for name, _ in shared}
        self._buffer_ids = frozenset(map(id, self._buffers.values()))
        # `update_inplace` replaces a tensor that it cannot assign to.
        bound = (*targets.values(), *(inputs[name] for name in self._buffers))
        self._replaceable = [(value, value._tensor) for value in bound if not hasattr(value._tensor, "__setitem__")]

        self._others = {name: port for name, port in engine.inputs.items() if name not in self._buffers}
        self._checker = FeedChecker(self._others, {}, engine.feeds.find_device)
        self._wanted = {name: to if isinstance(to, Device) else to._device for name, to in outputs.items()}
        self._fed: dict[str, Device] | None = None
        self._schedule: weakref.ref[Schedule] | None = None
        """The one for the other feeds' devices in the last run, which are `_fed`."""

        self._bound: list[Any] = list(outputs.values())
        self._outputs = _described(engine, outputs)
        self._written_over = written_over = {output: self._buffers[name] for name, output in shared}
        self._apart = [each for each in self._outputs if each.name not in written_over]
        self._written_at = [each.position for each in self._outputs if each.name in written_over]
        self._written = [written_over[each.name] for each in self._outputs if each.name in written_over]

    def is_changed_by(self, name: str, feed: Any) -> bool:
        """Whether binding that input may make a buffer, or end one."""
        return name in self._buffers or (lies_on_device(feed) and id(feed._tensor) in self._target_ids)

    def serves(self, engine: Engine) -> bool:
        if self._engine() is not engine or self._plan() is not engine.plan:
            return False
        return not self._replaceable or all(value._tensor is tensor for value, tensor in self._replaceable)

    def run(self, engine: Engine, feeds: Mapping[str, Any]) -> list[OrtValue] | None:
        """Each bound output, in its place. None if the run must be an ordinary one."""
        if feeds.keys() != engine.inputs.keys():
            return None
        others, devices = self._checker.check({name: feeds[name] for name in self._others})
        schedule = self._schedule_for(engine, devices)
        taken = set(map(id, others.values()))
        if schedule is None or not self._buffer_ids.isdisjoint(taken):
            return None
        results = schedule.run(self._buffers | others)

        all_written = all(map(is_, map(results.__getitem__, self._written_at), self._written))
        values, given, copies = self._bound.copy(), set[int](), []
        for name, place, position, device, on_host, dtype, target in self._apart if all_written else self._outputs:
            tensor = results[position]
            if on_host:
                value = OrtValue(owned(tensor, given))
            elif name in self._written_over and tensor is self._written_over[name]:
                continue
            else:
                if id(tensor) in taken or id(tensor) in self._buffer_ids or id(tensor) in schedule.constant_ids:
                    tensor = copied_on(device, name, tensor)
                taken.add(id(tensor))
                value = OrtValue(tensor, device, dtype)
            if target is None:
                values[place] = value
            else:
                copies.append((name, target, value))
        for name, target, value in copies:  # Last, since a result may be what one of the targets holds now.
            write_output(name, target, value)
        return values

    def _schedule_for(self, engine: Engine, fed: dict[str, Device]) -> Schedule | None:
        if self._schedule and fed == self._fed and (schedule := self._schedule()):
            return schedule
        if not (fed or self._shared) and all(each.on_host for each in self._outputs):
            return None  # A kernel on the host may overwrite its inputs, which is for `InPlace` to offer.
        schedule = engine.schedule(self._homes | fed, self._wanted, self._shared)
        self._schedule, self._fed = weakref.ref(schedule) if schedule else None, fed
        return schedule


def lies_on_device(value: Any) -> TypeGuard[OrtValue]:
    return isinstance(value, OrtValue) and value._device.name != HOST.name


def _pairs(engine: Engine, inputs: Mapping[str, Any], targets: Mapping[str, OrtValue]) -> Shared:
    """The inputs and outputs that are bound to one tensor, to which nothing else is."""
    sources = {name: feed for name, feed in inputs.items() if lies_on_device(feed)}
    uses = Counter(id(value._tensor) for value in (*sources.values(), *targets.values()))
    outputs = {id(target._tensor): name for name, target in targets.items()}
    return tuple(
        (name, outputs[key])
        for name, feed in sources.items()
        if name in engine.inputs and (key := id(feed._tensor)) in outputs and uses[key] == 2
    )


def _described(engine: Engine, outputs: Mapping[str, Device | OrtValue]) -> list[_Output]:
    """Those of the bound outputs that are the model's own, and no inner tensors."""
    positions = {name: position for position, name in enumerate(engine.plan.outputs)}
    types = {port.name: port.dtype for port in engine.outputs}
    described = []
    for place, (name, to) in enumerate(outputs.items()):
        device, target = (to, None) if isinstance(to, Device) else (to._device, to)
        if name in positions:
            described.append(_Output(name, place, positions[name], device, device == HOST, types.get(name), target))
    return described
