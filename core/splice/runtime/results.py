"""Results belong to the caller."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np

from splice.contract import Device
from splice.errors import OutOfMemory
from splice.ort.terms.sparse import SparseTensor, sparse_of
from splice.runtime.members import blaming
from splice.runtime.reuse import is_lent
from splice.system.wording import memory_text

_ARRAYS = (np.ndarray, np.generic)


def owned(value: Any, given: set[int]) -> Any:
    """`value` as something that the caller may keep and change, sharing memory with nothing.

    Feeds and constants are read-only inside a run, so a writable array that owns its memory was made by it.
    `given` gathers the ids of the run's results so far, so that no array is handed out twice.
    """
    if isinstance(value, list):
        if value and type(value[0]) is dict:  # A classifier gives one for each row.
            return list(map(dict.copy, value))
        return [owned(item, given) for item in value]
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, _ARRAYS):
        flags = value.flags
        if not (flags.writeable and flags.c_contiguous and (flags.owndata or is_lent(value))) or id(value) in given:
            try:
                value = np.array(value, order="C")
            except MemoryError as error:
                raise OutOfMemory(f"A result cannot be copied. {memory_text(error)}") from None
        given.add(id(value))
        return value
    return copy.deepcopy(value) if isinstance(value, SparseTensor) else value


def copied_on(device: Device, name: str, tensor: Any) -> Any:
    """A copy of a result that is a feed, a weight or another result too."""
    with blaming(device.name, f"copying {name!r}"):
        return device.upload(device.download(tensor))


def with_sparse(results: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """The results, with the named ones as sparse tensors. A model's sparse constants are dense within a run."""
    for name in names:
        if isinstance(results.get(name), np.ndarray):
            results[name] = sparse_of(results[name])
    return results
