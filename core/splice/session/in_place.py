"""Runs on the host in which outputs are bound to the memory of inputs, as a decoder's presents are to its pasts."""

from __future__ import annotations

import weakref
from bisect import bisect_left
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from splice.contract import HOST, Device
from splice.runtime.engine import Engine
from splice.runtime.feeds import FeedChecker
from splice.runtime.results import owned
from splice.session.values import OrtValue


class InPlace:
    """What is worked out once for as long as those bindings stay. A step of a decoder feels each microsecond.

    It holds the engine only weakly, so that a closed session's kernels go.
    """

    def __init__(self, engine: Engine, inputs: Mapping[str, Any], outputs: Mapping[str, Device | OrtValue]) -> None:
        arrays = {name: array for name, feed in inputs.items() if (array := _plain(feed)) is not None}
        sources = {_place(array): name for name, array in arrays.items() if _is_as_declared(engine, name, array)}
        targets = {_place(array): name for name, to in outputs.items() if (array := _plain(to)) is not None}
        shared = tuple((sources[place], name) for place, name in targets.items() if place in sources)
        self._engine, self._plan = weakref.ref(engine), weakref.ref(engine.plan)
        self.buffers = {name: arrays[name].view() for name, _ in shared}
        """By input. As views, they are never taken for a run's own results."""
        self._bounds = sorted(map(byte_bounds, self.buffers.values()))
        apart = all(end <= start for (_, end), (start, _) in pairwise(self._bounds))
        on_host = all((to if isinstance(to, Device) else to._device) == HOST for to in outputs.values())
        schedule = engine.schedule({}, dict.fromkeys(outputs, HOST), shared) if shared and apart and on_host else None
        self._schedule = weakref.ref(schedule) if schedule else None
        for name, buffer in self.buffers.items():
            engine.feeds.check_one(name, buffer)  # The session may have been resized since it was bound.
            buffer.flags.writeable = schedule is not None and name in schedule.overwritable
        self._names = engine.inputs.keys()
        self._others = {name: port for name, port in engine.inputs.items() if name not in self.buffers}
        self._checker = FeedChecker(self._others, {}, engine.feeds.find_device)
        written_over = {output: self.buffers[name] for name, output in shared}
        self._outputs = [(engine.plan.outputs.index(name), written_over.get(name)) for name in outputs if schedule]

    def serves(self, engine: Engine) -> bool:
        is_same = self._engine() is engine and self._plan() is engine.plan
        return is_same and (self._schedule is None or self._schedule() is not None)

    def run(self, feeds: Mapping[str, Any]) -> list[Any] | None:
        """Each bound output, or WRITTEN if it is in its place already. None if the run must be an ordinary one."""
        schedule = self._schedule and self._schedule()
        if not schedule or feeds.keys() != self._names:
            return None
        others, devices = self._checker.check({name: feeds[name] for name in self._others})
        if devices or any(map(self._touches, others.values())):
            return None
        results, given = schedule.run(self.buffers | others), set[int]()
        return [
            WRITTEN if buffer is not None and results[i] is buffer else owned(results[i], given)
            for i, buffer in self._outputs
        ]

    def _touches(self, feed: Any) -> bool:
        """Whether the feed may lie in one of the buffers."""
        if not isinstance(feed, np.ndarray):
            return isinstance(feed, list) and any(map(self._touches, feed))
        start, end = byte_bounds(feed)
        before = bisect_left(self._bounds, (end, 0))
        return before > 0 and self._bounds[before - 1][1] > start


WRITTEN = object()


def _plain(value: Any) -> NDArray[Any] | None:
    """The bound value's array, if it is one on the host that a kernel can write as it is."""
    array = value._tensor if isinstance(value, OrtValue) and value._device == HOST else value
    is_numbers = type(array) is np.ndarray and array.dtype.isnative and array.dtype.kind not in "OSUT"
    return array if is_numbers and array.flags.carray and array.size else None


def _is_as_declared(engine: Engine, name: str, array: NDArray[Any]) -> bool:
    """Whether a kernel gets the feed in this very shape. A scalar may be fed as a vector of one."""
    return name in engine.inputs and (engine.inputs[name].shape != () or array.ndim == 0)


def _place(array: NDArray[Any]) -> tuple[Any, ...]:
    return array.ctypes.data, array.shape, array.dtype
