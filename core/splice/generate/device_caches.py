"""The ways in which a decoder's states stay on a device from one run to the next.

In the two with buffers, all runs on one token have feeds of the same shapes until the buffers grow. A provider can
then record one such run, and replay it for the others.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import splice
from splice.generate.caches import Feeds, GrowingCache, bound_logits, capacity_for
from splice.generate.folder import Folder
from splice.generate.ports import LOGITS, MASK, State

Homes = Mapping[str, splice.Device]
"""The device on which each past is read."""


class _Buffers:
    """For each state, a tensor that is bound as both its past and its present."""

    def __init__(self, session: splice.InferenceSession, homes: Homes) -> None:
        self._session, self._homes = session, homes
        self._binding = session.io_binding()
        self._binding.bind_output(LOGITS)
        self._values: dict[str, splice.OrtValue] = {}

    def read(self, state: State) -> NDArray[Any]:
        return self._values[state.past].numpy()

    def write(self, state: State, array: NDArray[Any]) -> None:
        """A tensor of that shape is kept, since what a provider has recorded may hold its address."""
        value = self._values.get(state.past)
        if value is not None and tuple(value.shape()) == array.shape:
            value.update_inplace(array)
            return
        value = splice.OrtValue.ortvalue_from_numpy(array, self._homes[state.past])
        self._values.pop(state.past, None)
        self._binding.bind_ortvalue_input(state.past, value)
        self._binding.bind_ortvalue_output(state.present, value)
        self._values[state.past] = value

    def run(self, feeds: Feeds) -> NDArray[Any]:
        try:
            return bound_logits(self._session, self._binding, feeds)
        except BaseException:
            self._values = {}  # A device may tie an error to the tensors that the run has written.
            raise


class SharedDeviceCache:
    """As `SharedCache`. If `pads`, a step's mask is filled with zeros on the right, to the buffers' length."""

    def __init__(
        self, session: splice.InferenceSession, states: Sequence[State], homes: Homes, folder: Folder, pads: bool
    ) -> None:
        self._buffers, self._states, self._folder, self._pads = _Buffers(session, homes), states, folder, pads
        self._capacity = 0

    def clear(self) -> None:
        self._capacity = 0

    def rewind(self, length: int, kept: int) -> bool:
        """Keep only the first of the `length` tokens, if each of them still has its rows."""
        return all(state.axis is not None for state in self._states)

    def reserve(self, kept: int, total: int) -> None:
        """Make room for `total` tokens, of which the first `kept` are there."""
        if total <= self._capacity:
            return
        capacity = capacity_for(total, self._folder.context_length)
        for state in self._states:
            buffer = state.zeros(capacity)
            if kept:
                state.first(buffer, kept)[...] = state.first(self._buffers.read(state), kept)
            self._buffers.write(state, buffer)
        self._capacity = capacity

    def run(self, feeds: Feeds) -> NDArray[Any]:
        if self._pads and feeds["input_ids"].size == 1:
            total = feeds[MASK].size
            mask = np.zeros((1, self._folder.mask_width(total, self._capacity)), feeds[MASK].dtype)
            mask[0, :total] = 1
            feeds = {**feeds, MASK: mask}
        return self._buffers.run(feeds)


class LeftPaddedCache(GrowingCache):
    """For a model that `fixed_present` has rewritten. In a step, the tokens' rows are the last of their buffers.

    The mask hides the rows before them, and each step drops one of those. A run on several tokens has no padding, and
    its pasts and presents lie on the host.
    """

    def __init__(self, session: splice.InferenceSession, states: Sequence[State], homes: Homes, folder: Folder) -> None:
        super().__init__(session, states)
        self._buffers, self._folder = _Buffers(session, homes), folder
        self._width = 0
        """That of a step's mask, which has one place more than the buffers have rows."""
        self._held = 0
        """The tokens in the buffers. 0 while the pasts are on the host."""

    def clear(self) -> None:
        super().clear()
        self._width = self._held = 0

    def rewind(self, length: int, kept: int) -> bool:
        """Keep only the first of the `length` tokens, if each of them still has its rows."""
        if self._held and self._held == self._width:  # The mask could grow no wider, so the first row is gone.
            return False
        self._unpad()
        return super().rewind(length, kept)

    def run(self, feeds: Feeds) -> NDArray[Any]:
        if feeds["input_ids"].size > 1:
            self._unpad()
            return super().run(feeds)
        total = feeds[MASK].size
        if total >= self._width:
            width = self._folder.mask_width(total, capacity_for(total + 1, self._folder.context_length))
            if width != self._width:
                self._unpad()
                self._width = width
        if not self._held:
            self._pad(total - 1)
        mask = np.zeros((1, self._width), feeds[MASK].dtype)
        mask[0, -total:] = 1
        logits = self._buffers.run({**feeds, MASK: mask})
        self._held = total
        return logits

    def _pad(self, rows: int) -> None:
        for state in self._states:
            buffer = state.zeros(self._width - 1)
            state.last(buffer, rows)[...] = self._pasts.pop(state.past)
            self._buffers.write(state, buffer)

    def _unpad(self) -> None:
        if self._held:
            self._pasts = {state.past: state.last(self._buffers.read(state), self._held) for state in self._states}
            self._held = 0


class GrowingDeviceCache:
    """As `GrowingCache`, for a model whose cache cannot have a fixed size."""

    def __init__(self, session: splice.InferenceSession, states: Sequence[State], homes: Homes) -> None:
        self._session, self._states = session, states
        self._binding = session.io_binding()
        self._binding.bind_output(LOGITS)
        for state in states:
            self._binding.bind_output(state.present, homes[state.past])
        self._pasts: Sequence[splice.OrtValue] = ()

    def clear(self) -> None:
        self._pasts = [splice.OrtValue.ortvalue_from_numpy(state.zeros()) for state in self._states]

    def rewind(self, length: int, kept: int) -> bool:
        """Keep only the first of the `length` tokens, if each of them still has its rows."""
        pasts = [(state, value.numpy()) for state, value in zip(self._states, self._pasts, strict=True)]
        if any(state.axis is None or array.shape[state.axis] != length for state, array in pasts):
            return False
        self._pasts = [splice.OrtValue.ortvalue_from_numpy(state.first(array, kept)) for state, array in pasts]
        return True

    def reserve(self, kept: int, total: int) -> None:
        """The model makes its own room."""

    def run(self, feeds: Feeds) -> NDArray[Any]:
        for state, value in zip(self._states, self._pasts, strict=True):
            self._binding.bind_ortvalue_input(state.past, value)
        logits = bound_logits(self._session, self._binding, feeds)
        self._pasts = self._binding.get_outputs()[1:]
        return logits
