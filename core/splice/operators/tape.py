"""The kernel of an `OpTable`: it runs a partition by calling one function for each node. It knows no graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from splice.contract import HOST, Body, Device, Repetition
from splice.errors import InvalidArgument, InvalidModel, OutOfMemory, ProviderError, SpliceError, Unsupported
from splice.operators.entry import OpEntry
from splice.operators.meters import Meter
from splice.system.wording import memory_text

Operator = tuple[str, str, int]
"""A domain, a name, and the opset of the node's form."""


class Call(NamedTuple):
    """A node, or a conversion between widths of float."""

    text: str
    """What messages call it."""
    node: str
    operator: Operator | None
    """None for a conversion."""
    keywords: Mapping[str, Any]
    bodies: Sequence[str]
    """The graph attributes. Their captures are the last of `reads`."""
    meter: Meter | None
    reads: list[int]
    writes: list[int]
    frees: list[int]


class Tape(NamedTuple):
    """Slot 0 holds None, for inputs that are left out. Then come the partition's inputs, and then the `blank` slots."""

    calls: Sequence[Call]
    blank: Sequence[Any]
    """What each further slot holds before a run: a constant on the host, or None."""
    outputs: Sequence[int]
    is_plain: bool
    """Whether all keywords are plain values, so that it can be saved."""

    def saved(self) -> list[Any] | None:
        calls = [call._asdict() | {"meter": call.meter and call.meter.saved()} for call in self.calls]
        return [[list(call.values()) for call in calls], self.blank, self.outputs] if self.is_plain else None

    @staticmethod
    def restored(saved: list[Any]) -> Tape:
        made = []
        for text, node, operator, keywords, bodies, meter, *slots in saved[0]:
            made.append(Call(text, node, operator, keywords, bodies, meter and Meter(*meter), *slots))
        return Tape(made, saved[1], saved[2], is_plain=True)


class TapeKernel:
    """`entry` gives an operator's entry, and `body` a graph of the named node. `counting` is for a memory limit."""

    def __init__(
        self,
        tape: Tape,
        provider: str,
        device: Device,
        entry: Callable[[Operator], OpEntry],
        body: Callable[[str, str], Body],
        counting: bool,
    ) -> None:
        self.tape, self._provider, self._on_host = tape, provider, device == HOST
        self._blank = [None if each is None else device.upload(each) for each in tape.blank]
        self._outputs = tape.outputs
        self._steps = []
        for call in tape.calls:
            function = _bound(entry(call.operator), call) if call.operator else partial(np.asarray, **call.keywords)
            if call.bodies:
                bodies = {name: body(call.node, name) for name in call.bodies}
                own = len(call.reads) - sum(len(each.captures) for each in bodies.values())
                function = partial(_with_bodies, function, own, bodies, device)
            if call.meter:
                function = call.meter.around(function, counting)
            self._steps.append((call, function, call.reads, call.writes, call.frees))

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        slots = [None, *inputs, *self._blank]
        for call, function, reads, writes, frees in self._steps:
            try:
                result = function(*[slots[slot] for slot in reads])
            except Unsupported as error:
                raise Unsupported(f"{call.text}: {error}") from error
            except MemoryError as error:
                slots = []  # The traceback would keep the tensors.
                raise OutOfMemory(f"Cannot run {call.text}: {memory_text(error)}") from None
            except InvalidArgument as error:
                raise InvalidArgument(f"Cannot run {call.text}: {error}") from None
            except SpliceError:
                raise
            except Exception as error:
                raise ProviderError(
                    f"Provider {self._provider!r} failed at {call.text}: {type(error).__name__}: {error}"
                ) from error
            if type(result) is np.ndarray and len(writes) == 1:  # The usual case, which a small model feels.
                slots[writes[0]] = result
            else:
                _store(call, result if isinstance(result, tuple) else (result,), slots, self._on_host)
            for slot in frees:
                slots[slot] = None
        return [slots[slot] for slot in self._outputs]


def _bound(entry: OpEntry, call: Call) -> Callable[..., Any]:
    try:
        return entry._bound(call.keywords)
    except InvalidArgument as error:
        raise InvalidModel(f"The model's {call.text} is malformed: {error}") from None


class _Closure:
    """A Body whose captures are already given."""

    captures: Sequence[Any] = ()

    def __init__(self, body: Body, captured: Sequence[Any]) -> None:
        self._body, self._captured, self.outputs = body, captured, body.outputs

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return self._body([*inputs, *self._captured])

    def repeat(self, inputs: Sequence[Any], how: Repetition, limit: int) -> tuple[int, Sequence[Any]]:
        return self._body.repeat([*inputs, *self._captured], how, limit)


def _with_bodies(
    function: Callable[..., Any], count: int, bodies: dict[str, Body], device: Device, *inputs: Any
) -> Any:
    captured = map(device.download, inputs[count:])
    closures = {name: _Closure(body, list(islice(captured, len(body.captures)))) for name, body in bodies.items()}
    return function(*inputs[:count], **closures)


def _store(call: Call, results: Sequence[Any], slots: list[Any], on_host: bool) -> None:
    if len(results) < len(call.writes):
        raise Unsupported(f"{call.text} has {len(call.writes)} outputs, and only {len(results)} are implemented")
    for slot, value in zip(call.writes, results, strict=False):
        slots[slot] = np.asarray(value) if on_host and isinstance(value, np.generic) else value
