"""Find out whether padding changes a decoder's answer. Some exports ignore the mask's values, or go by its width.

A trial runs one step after a short prompt, with and without padding. The rows that the mask hides hold large numbers.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

import splice
from splice.errors import SpliceError
from splice.generate.caches import Feeds
from splice.generate.folder import ROPE_CHOICE, Folder
from splice.generate.ports import LOGITS, MASK, Ports, State
from splice.system.imports import imported

_ROWS = 4  # Of the tokens before the step.
_WIDTH = 64  # Of the padded mask.
_LOUDNESS = 8  # How much larger the hidden rows are than the others.
# As shares of the largest value. Sums of other lengths are rounded differently, and later layers add to that.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 2e-3, 8e-2


def may_pad_right(session: splice.InferenceSession, ports: Ports, folder: Folder) -> bool:
    """Whether a model with shared buffers counts the ones of its mask, and heeds nothing else in it."""
    width = folder.mask_width(_ROWS + 1, _WIDTH)
    switches_unseen = folder.rope_switch is None and ROPE_CHOICE in session._open().engine.signature.tensors
    if width <= _ROWS + 1 or switches_unseen:
        return False
    try:
        pasts = _noise(ports.states, width, _LOUDNESS)
        for state, past in zip(ports.states, _prompted(session, ports, room=width), strict=True):
            state.first(pasts[state.past], _ROWS)[...] = state.first(past, _ROWS)
        plain = _step(ports) | pasts
        padded = plain | {MASK: np.pad(plain[MASK], [(0, 0), (0, width - _ROWS - 1)])}
        wanted, found = _run(session, ports, plain), _run(session, ports, padded)
    except SpliceError:
        return False
    for i, state in enumerate(ports.states, 1):
        wanted[i], found[i] = state.first(wanted[i], _ROWS + 1), state.first(found[i], _ROWS + 1)
    return _agree(wanted, found, _tolerance(session, ports))


def may_pad_left(session: splice.InferenceSession, ports: Ports, folder: Folder) -> bool:
    """Whether a model that `fixed_present` has rewritten hides what its mask hides, and goes by its position_ids."""
    width = folder.mask_width(_ROWS + 1, _WIDTH)
    steps_over_switch = ports.single_token and folder.rope_switch is not None  # The step at the switch loses a row.
    if width <= _ROWS + 1 or steps_over_switch or any(state.axis is None for state in ports.states):
        return False
    try:
        plain, pasts = _step(ports), _noise(ports.states, width - 1, _LOUDNESS)
        for state, past in zip(ports.states, _prompted(session, ports, room=0), strict=True):
            plain[state.past] = state.last(pasts[state.past], _ROWS)[...] = past
        padded = plain | pasts | {MASK: np.pad(plain[MASK], [(0, 0), (width - _ROWS - 1, 0)])}
        moved = plain | {"position_ids": np.full_like(plain["position_ids"], width - 1)}
        wanted, found, misplaced = (_run(session, ports, feeds) for feeds in (plain, padded, moved))
    except SpliceError:
        return False
    for i, state in enumerate(ports.states, 1):
        if found[i].shape != pasts[state.past].shape:
            return False
        found[i] = state.last(found[i], _ROWS)
    # Positions may count for less than the tolerance, so they are a measure of their own.
    goes_by_positions = _distance(wanted[0], found[0]) <= _distance(wanted[0], misplaced[0]) / 2
    return goes_by_positions and _agree(wanted, found, _tolerance(session, ports))


def _tokens(ports: Ports) -> list[int]:
    """Those of the prompt, and then the step's. They avoid the vocabulary's ends, where special and unused ones lie."""
    return [ports.vocabulary_size * place // (_ROWS + 2) for place in range(1, _ROWS + 2)]


def _step(ports: Ports) -> dict[str, NDArray[Any]]:
    return ports.feeds(_tokens(ports)[_ROWS:], _ROWS)


def _prompted(session: splice.InferenceSession, ports: Ports, room: int) -> list[NDArray[Any]]:
    """The states after the prompt, from pasts of `room` rows. On noise instead, a model magnifies rounding errors."""
    if ports.single_token:
        return list(_noise(ports.states, _ROWS, 1).values())
    pasts = {state.past: state.zeros(room) for state in ports.states}
    return _run(session, ports, ports.feeds(_tokens(ports)[:_ROWS], 0) | pasts)[1:]


def _noise(states: tuple[State, ...], rows: int, loudness: float) -> dict[str, NDArray[Any]]:
    rng = np.random.default_rng(rows)
    shapes = {state: state.zeros(rows).shape for state in states}
    return {state.past: (loudness * rng.standard_normal(shape)).astype(state.dtype) for state, shape in shapes.items()}


def _run(session: splice.InferenceSession, ports: Ports, feeds: Feeds) -> list[NDArray[Any]]:
    return session.run([LOGITS, *(state.present for state in ports.states)], feeds)


def _tolerance(session: splice.InferenceSession, ports: Ports) -> float:
    lowered = any(partition.precision for partition in session._plan().partitions)
    lowered = lowered or bool(imported("splice.model.source").permitted_precision(session._open().source))
    return _TOLERANCE_IN_16_BITS if lowered or any(state.dtype.itemsize < 4 for state in ports.states) else _TOLERANCE


def _agree(wanted: list[NDArray[Any]], found: list[NDArray[Any]], tolerance: float) -> bool:
    return all(
        a.shape == b.shape and _distance(a, b) <= tolerance * _distance(a, np.zeros_like(a))
        for a, b in zip(wanted, found, strict=True)
    )


def _distance(a: NDArray[Any], b: NDArray[Any]) -> float:
    """NaN unless both are finite, so that no comparison with it holds."""
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        return np.nan
    return float(np.abs(a.astype(np.float64) - b.astype(np.float64)).max(initial=0))
