"""The two ways in which a decoder's states get from one run to the next on the host."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

import splice
from splice.generate.ports import LOGITS, State

_MIN_CAPACITY = 256
_CAPACITY_STEP = 64

Feeds = Mapping[str, NDArray[Any]]


class Cache(Protocol):
    """Holds a decoder's states. After a call that raises, the next is `clear`."""

    def clear(self) -> None:
        """Begin a new sequence."""

    def rewind(self, length: int, kept: int) -> bool:
        """Keep only the first of the `length` tokens, if each of them still has its rows."""

    def reserve(self, kept: int, total: int) -> None:
        """Make room for `total` tokens, of which the first `kept` are there."""

    def run(self, feeds: Feeds) -> NDArray[Any]:
        """The logits of a run on these feeds and the states."""


def capacity_for(total: int, context_length: int | None) -> int:
    """The rows of a buffer that is made for `total` tokens."""
    wanted = max(total + total // 2, _MIN_CAPACITY)
    return -(-min(wanted, context_length or wanted) // _CAPACITY_STEP) * _CAPACITY_STEP


class GrowingCache:
    """Each run's presents are the next one's pasts."""

    def __init__(self, session: splice.InferenceSession, states: Sequence[State]) -> None:
        self._session, self._states = session, states
        self._outputs = [LOGITS, *(state.present for state in states)]
        self._pasts: dict[str, NDArray[Any]] = {}

    def clear(self) -> None:
        self._pasts = {state.past: state.zeros() for state in self._states}

    def rewind(self, length: int, kept: int) -> bool:
        """Keep only the first of the `length` tokens, if each of them still has its rows."""
        if any(state.axis is None or self._pasts[state.past].shape[state.axis] != length for state in self._states):
            return False
        self._pasts = {state.past: state.first(self._pasts[state.past], kept) for state in self._states}
        return True

    def reserve(self, kept: int, total: int) -> None:
        """The model makes its own room."""

    def run(self, feeds: Feeds) -> NDArray[Any]:
        logits, *presents = self._session.run(self._outputs, {**feeds, **self._pasts})
        self._pasts = dict(zip(self._pasts, presents, strict=True))
        return logits


class SharedCache:
    """One buffer is both a past and its present. The mask's length tells the model how many of its rows count."""

    def __init__(self, session: splice.InferenceSession, states: Sequence[State], context_length: int | None) -> None:
        self._session, self._states, self._context_length = session, states, context_length
        self._binding = session.io_binding()
        self._binding.bind_output(LOGITS)
        self._buffers: dict[str, NDArray[Any]] = {}
        self._capacity = 0

    def clear(self) -> None:
        self._buffers, self._capacity = {}, 0

    def rewind(self, length: int, kept: int) -> bool:
        """Keep only the first of the `length` tokens, if each of them still has its rows."""
        return all(state.axis is not None for state in self._states)

    def reserve(self, kept: int, total: int) -> None:
        """Make room for `total` tokens, of which the first `kept` are there."""
        if total <= self._capacity:
            return
        capacity = capacity_for(total, self._context_length)
        for state in self._states:
            buffer = state.zeros(capacity)
            if kept:
                state.first(buffer, kept)[...] = state.first(self._buffers[state.past], kept)
            self._buffers[state.past] = buffer
            value = splice.OrtValue.ortvalue_from_numpy(buffer)
            self._binding.bind_ortvalue_input(state.past, value)
            self._binding.bind_ortvalue_output(state.present, value)
        self._capacity = capacity

    def run(self, feeds: Feeds) -> NDArray[Any]:
        return bound_logits(self._session, self._binding, feeds)


def bound_logits(session: splice.InferenceSession, binding: splice.IOBinding, feeds: Feeds) -> NDArray[Any]:
    """Run on the feeds and on what is bound already. The logits are the first bound output."""
    for name, feed in feeds.items():
        binding.bind_cpu_input(name, feed)
    session.run_with_iobinding(binding)
    return binding.get_outputs()[0].numpy()
