"""The short way through a run, for a plan that is one self-contained kernel. A small model's time is Python's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from splice.contract import HOST
from splice.errors import InvalidArgument, Unsupported
from splice.runtime.feeds import TEXT, as_strings, as_tensor
from splice.runtime.ports import Port
from splice.runtime.runner import Runner
from splice.runtime.supervision import supervision

_MAX_SELECTIONS = 64


class Shortcut:
    """Passes plain arrays straight to the kernel, and its results to the caller. All else it leaves to the engine."""

    def __init__(self, runner: Runner, inputs: Mapping[str, Port]) -> None:
        self._compute, plan = runner.computes[0], runner.plan
        positions = {name: i for i, name in enumerate(self._compute.partition.inputs)}
        unread = len(positions)  # One more place takes the feeds that nothing reads.
        self._ports = [(name, positions.get(name, unread), port) for name, port in inputs.items()]
        self._blank: list[Any] = [None] * (unread + 1)
        self._places = {name: self._compute.partition.outputs.index(name) for name in plan.outputs}
        self._selections: dict[tuple[str, ...], list[int] | None] = {}
        self._all = list(self._places.values())
        self._in_order = self._all == list(range(len(self._compute.partition.outputs)))
        self._failed = False

    @staticmethod
    def of(runner: Runner, inputs: Mapping[str, Port]) -> Shortcut | None:
        if len(runner.computes) != 1 or any(port.dtype is None for port in inputs.values()):
            return None
        (compute,), outputs = runner.computes, runner.plan.outputs
        if compute.member.device != HOST or compute.member.turn or not getattr(compute.kernel, "self_contained", False):
            return None
        fed = all(name in inputs or name in compute.partition.baked for name in compute.partition.inputs)
        made = len(set(outputs)) == len(outputs) and set(outputs) <= set(compute.partition.outputs)
        return Shortcut(runner, inputs) if fed and made else None

    def run(self, names: Any, feeds: Any) -> list[Any] | None:
        """The results, or None if the engine must make this run."""
        if type(feeds) is not dict or len(feeds) != len(self._ports) or self._failed or supervision.get():
            return None
        selection = self._all if names is None else self._selection(names)
        if selection is None:
            return None
        inputs = self._blank.copy()
        for name, position, port in self._ports:
            x = feeds.get(name)
            if type(x) is not np.ndarray:
                return None
            if x.dtype is not port.dtype or x.shape != port.accepted[0]:
                try:
                    x = as_tensor(x, port, port.dtype)  # type: ignore[arg-type]
                except InvalidArgument:
                    return None
            elif x.dtype is TEXT:
                x = as_strings(x)
            inputs[position] = x
        del inputs[-1]
        try:
            outputs = self._compute.kernel(inputs)
        except Exception as error:  # The engine reports it, or hands the partition over, as it will often have to.
            self._failed = isinstance(error, Unsupported)
            return None
        if selection is self._all and self._in_order and type(outputs) is list:
            return outputs
        return [outputs[place] for place in selection]

    def _selection(self, names: Any) -> list[int] | None:
        """The places of the named outputs among the kernel's, if they are distinct outputs of the model."""
        if type(names) is not list and type(names) is not tuple:
            return None
        try:
            return self._selections[tuple(names)]
        except KeyError:
            selection = self._select(names)
            if len(self._selections) < _MAX_SELECTIONS:
                self._selections[tuple(names)] = selection
            return selection
        except TypeError:
            return None

    def _select(self, names: Sequence[str]) -> list[int] | None:
        if len(set(names)) < len(names) or not self._places.keys() >= set(names):
            return None
        places = [self._places[name] for name in names]
        return self._all if places in ([], self._all) else places
