"""What each input of a decoder is for."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import splice
from splice.generate.folder import Folder, no_decoder
from splice.system.imports import imported
from splice.system.wording import listed, shape_text

_LINE = 64  # Bytes.
LOGITS, MASK = "logits", "attention_mask"
_STEP_INPUTS = ("input_ids", MASK, "position_ids", "use_cache_branch", "num_logits_to_keep")
_PAST = re.compile(r"^past(_key_values)?")
_WINDOW_SLACK = 64  # Rows beyond its window, so that a sliding cache drops old keys only once in as many steps.


@dataclass(frozen=True)
class State:
    """An input that takes what an output gave in the step before."""

    past: str
    present: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    """Its shape before the first token."""
    axis: int | None
    """The axis with a row for each token. None for a recurrent state or a sliding window, which keep their shape."""

    def zeros(self, rows: int = 0) -> NDArray[Any]:
        """It starts at a cache line, so that no vector of a row lies in two."""
        shape = [rows if axis == self.axis else size for axis, size in enumerate(self.shape)]
        size = math.prod(shape) * self.dtype.itemsize
        memory = np.zeros(size + _LINE, np.uint8)
        return memory[-memory.ctypes.data % _LINE :][:size].view(self.dtype).reshape(shape)

    def first(self, array: NDArray[Any], rows: int) -> NDArray[Any]:
        """A view of the rows of the first tokens."""
        return array if self.axis is None else array[(slice(None),) * self.axis + (slice(rows),)]

    def last(self, array: NDArray[Any], rows: int) -> NDArray[Any]:
        """A view of the last rows."""
        assert self.axis is not None
        return array[(slice(None),) * self.axis + (slice(array.shape[self.axis] - rows, None),)]


@dataclass(frozen=True)
class Ports:
    types: Mapping[str, np.dtype[Any]]
    """The element types of the inputs that are no state."""
    states: tuple[State, ...]
    position_axes: tuple[int, ...]
    """The sizes of position_ids before its last axis. Multimodal rotary embeddings take three positions a token."""
    single_token: bool
    """Whether a run takes one token. Optimum's decoder_with_past_model.onnx does, whatever its shapes say."""
    vocabulary_size: int

    def feeds(self, tokens: list[int], start: int) -> dict[str, NDArray[Any]]:
        """The feeds beside the states, for tokens that follow `start` others."""
        types, end = self.types, start + len(tokens)
        feeds = {"input_ids": np.array([tokens], types["input_ids"])}
        if MASK in types:
            feeds[MASK] = np.ones((1, end), types[MASK])
        if "position_ids" in types:
            feeds["position_ids"] = np.empty((*self.position_axes, len(tokens)), types["position_ids"])
            feeds["position_ids"][...] = np.arange(start, end)
        if "use_cache_branch" in types:
            feeds["use_cache_branch"] = np.array([start > 0])
        if "num_logits_to_keep" in types:
            feeds["num_logits_to_keep"] = np.array(1, types["num_logits_to_keep"])
        return feeds


def present_of(name: str) -> str | None:
    """The name that the output has, if the input is a past."""
    return _PAST.sub("present", name) if _PAST.match(name) else None


def read_ports(session: splice.InferenceSession, folder: Folder) -> Ports:
    inputs = {port.name: port for port in session.get_inputs()}
    outputs = {port.name: port for port in session.get_outputs()}
    pasts = [name for name in inputs if present_of(name) in outputs]
    if "input_ids" not in inputs:
        raise no_decoder(folder.model, f"it takes {listed(inputs, 3)}, and no 'input_ids'")
    if LOGITS not in outputs or len(outputs[LOGITS].shape) not in (0, 3):
        raise no_decoder(folder.model, f"none of its outputs ({listed(outputs, 3)}) is {LOGITS!r} for each token")
    if not pasts and not folder.causal:
        raise no_decoder(folder.model, "it has no cache, and config.json names no causal language model")
    if unknown := [name for name in inputs if name not in _STEP_INPUTS and name not in pasts]:
        raise no_decoder(folder.model, f"it needs feeds that tokens do not give ({listed(unknown, 3)})")
    length = _last_size(inputs["input_ids"])
    if length and (length > 1 or not pasts):
        raise no_decoder(folder.model, f"its 'input_ids' is fixed to the length {length}")
    if not (vocabulary_size := _last_size(outputs[LOGITS]) or folder.vocabulary_size):
        raise no_decoder(folder.model, "neither it nor its settings state a vocab_size")
    positions = inputs["position_ids"].shape[:-1] if "position_ids" in inputs else []
    return Ports(
        types={name: _dtype(port) for name, port in inputs.items() if name in _STEP_INPUTS},
        states=tuple(_state(inputs[name], folder) for name in pasts),
        position_axes=tuple(size if isinstance(size, int) else 1 for size in positions) or (1,),
        single_token=length == 1 or (bool(pasts) and folder.model.name.startswith("decoder_with_past")),
        vocabulary_size=vocabulary_size,
    )


def _state(port: splice.NodeArg, folder: Folder) -> State:
    """Keys and values are [batch, heads, tokens, head size], or else have their tokens before the last axis too."""
    rank = len(port.shape)
    meanings: dict[int, int | None] = {0: 1, 1: folder.kv_heads, 3: folder.head_size} if rank == 4 else {0: 1}
    axis = None
    if rank > 2 and not isinstance(port.shape[-2], int):
        if "sliding" in str(port.shape[-2]) and folder.window:
            meanings[rank - 2] = folder.window + _WINDOW_SLACK
        else:
            axis, meanings[rank - 2] = rank - 2, 0
    sizes = [size if isinstance(size, int) else meanings.get(i) for i, size in enumerate(port.shape)]
    shape = tuple(size for size in sizes if size is not None)
    fixed_keys = port.name.endswith((".key", ".value")) and rank > 2 and isinstance(port.shape[-2], int)
    if not shape or len(shape) < rank or fixed_keys:
        raise no_decoder(folder.model, f"its cache {port.name!r} has an unknown layout, {shape_text(port.shape)}")
    return State(port.name, _PAST.sub("present", port.name), _dtype(port), shape, axis)


def _last_size(port: splice.NodeArg) -> int | None:
    return port.shape[-1] if port.shape and isinstance(port.shape[-1], int) else None


def _dtype(port: splice.NodeArg) -> np.dtype[Any]:
    name = port.type.removeprefix("tensor(").removesuffix(")")
    if name.startswith(("bfloat", "float8")):
        return np.dtype(getattr(imported("ml_dtypes"), name.replace("float8", "float8_")))
    return np.dtype("float32" if name == "float" else name)
