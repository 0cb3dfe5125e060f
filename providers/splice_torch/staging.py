"""Small tensors that a kernel works out on the host and then needs on its device."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splice_torch import symbols
from splice_torch.memory import from_array, send, to_array

kept: ContextVar[dict[Hashable, Tensor] | None] = ContextVar("staged", default=None)
"""The uploaded copies, by content. A CUDA graph cannot record an upload, so it keeps those of its rehearsal."""


def staged(value: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    if symbols.tracing.get():
        return symbols.staged(symbols.of_array(value) if isinstance(value, np.ndarray) else value, device)
    tensor = value if isinstance(value, Tensor) else from_array(value)
    if tensor.device == device:
        return tensor
    if tensor.numel() == 1:  # A kernel's argument, and no copy.
        return torch.full(tensor.shape, tensor.item(), dtype=tensor.dtype, device=device)
    if (copies := kept.get()) is None:
        return send(tensor, device)
    if (key := content(tensor)) not in copies:
        copies[key] = send(tensor, device)
    return copies[key]


def signature(inputs: Sequence[Tensor], on_host: Sequence[bool]) -> Hashable:
    """All that decides what a repeatable program asks of the device."""
    return tuple([content(x) if hosted else (x.shape, x.dtype) for x, hosted in zip(inputs, on_host, strict=True)])


def content(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.dtype, to_array(tensor).tobytes()
