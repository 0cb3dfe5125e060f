"""CUDA graphs: record a program's launches for shapes that come again, and replay them with one call."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from splice_torch import staging
from splice_torch.capture import Lane
from splice_torch.results import Pairs, Results, copy_all, write_back
from splice_torch.settings import exclusive

MAX_GRAPHS = 8  # Per partition.
MAX_SHAPES = 256  # Whose runs are counted.
MAX_PATIENCE = 64  # The most runs that a shape needs before it is recorded.


@dataclass(frozen=True)
class _Graph:
    graph: Any
    places: Sequence[int]
    """The inputs that are copied in. The others are on the host, or are read where they lie."""
    inputs: list[Tensor]
    outputs: Sequence[Tensor | int]
    """A number is that of the input that has been overwritten with the output."""
    flag: Tensor | None
    staged: dict[Hashable, Tensor]

    def replay(self, inputs: Sequence[Tensor]) -> Results:
        copy_all(self.inputs, [inputs[place] for place in self.places])
        self.graph.replay()
        outputs = [inputs[y] if isinstance(y, int) else y.clone() for y in self.outputs]
        return outputs, None if self.flag is None else self.flag.clone()


class Replays:
    """The graphs of one partition. A shape is recorded when it comes again, so an ever-growing cache records none.

    work: computes outputs that own their memory, within `settings`.
    """

    def __init__(
        self,
        work: Callable[[Sequence[Tensor]], Results],
        settings: Callable[[], AbstractContextManager[None]],
        on_host: Sequence[bool],
        lane: Lane,
        name: str,
    ) -> None:
        self._work, self._settings, self._on_host, self._lane, self._name = work, settings, on_host, lane, name
        self._graphs: dict[Hashable, _Graph] = {}
        self._runs: dict[Hashable, int] = {}
        self._patience = 2
        """It doubles when a graph is dropped, so that more shapes than graphs do not record on and on."""
        self._failed = False

    def __call__(self, inputs: Sequence[Tensor], pairs: Pairs) -> Results | None:
        """The results, or None if the caller is to compute them."""
        if not self._lane.is_usable():
            return None
        resident = tuple([(i, output, inputs[i].data_ptr(), inputs[i].stride()) for i, output in pairs])
        key = staging.signature(inputs, self._on_host), resident
        results = self._lane.in_turn(self._replayed, key, inputs)
        if results is None and not self._failed and self._runs.get(key, 0) >= self._patience:
            with self._settings(), exclusive:
                results = self._lane.in_turn(self._recorded, key, inputs, pairs)
        return results

    def _replayed(self, key: Hashable, inputs: Sequence[Tensor]) -> Results | None:
        if graph := self._graphs.pop(key, None):
            self._graphs[key] = graph
            return graph.replay(inputs)
        self._runs[key] = self._runs.pop(key, 0) + 1
        if len(self._runs) > MAX_SHAPES:
            del self._runs[next(iter(self._runs))]
        return None

    def _recorded(self, key: Hashable, inputs: Sequence[Tensor], pairs: Pairs) -> Results | None:
        if key not in self._graphs and not self._failed:
            try:
                self._keep(key, self._record(inputs, pairs))
            except Exception as error:
                reason = f"{type(error).__name__}: {str(error).strip().splitlines()[0] if str(error) else ''}"
            else:
                return self._replayed(key, inputs)
            self._work(inputs)  # If this raises too, the feeds are at fault, and others may yet be recorded.
            self._failed = True
            message = f"The partition of {self._name} cannot be recorded as a CUDA graph, so it runs without. {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return self._replayed(key, inputs)

    def _keep(self, key: Hashable, graph: _Graph) -> None:
        self._runs.pop(key, None)
        self._graphs[key] = graph
        if len(self._graphs) > MAX_GRAPHS:
            self._lane.drain()
            del self._graphs[next(iter(self._graphs))]
            self._patience = min(2 * self._patience, MAX_PATIENCE)

    def _record(self, inputs: Sequence[Tensor], pairs: Pairs) -> _Graph:
        resident = {i for i, _ in pairs}
        places = [i for i, on_host in enumerate(self._on_host) if not on_host and i not in resident]
        own = list(inputs)
        for place in places:
            own[place] = inputs[place].clone(memory_format=torch.contiguous_format)

        def work() -> Results:
            outputs, flag = self._work(own)
            return write_back(outputs, own, pairs), flag

        copies: dict[Hashable, Tensor] = {}
        token = staging.kept.set(copies)
        try:
            beside = next((each.graph for each in self._graphs.values()), None)
            graph, (outputs, flag) = self._lane.record(lambda: self._work(own), work, beside)
        finally:
            staging.kept.reset(token)
        written = {output: i for i, output in pairs if outputs[output] is own[i]}
        results = [written.get(position, y) for position, y in enumerate(outputs)]
        return _Graph(graph, places, [own[place] for place in places], results, flag, copies)
