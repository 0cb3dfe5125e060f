"""Feeds for a model when the user gives none."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from splice.errors import InvalidArgument
from splice.runtime.ports import Port

OPEN_SIZE = 32


def sample_feeds(ports: Mapping[str, Port]) -> dict[str, Any]:
    """A made-up feed for each input. Floats are normal noise; integers are 1, a valid mask, length and token alike.

    An open first axis gets 1, and a later one OPEN_SIZE.
    """
    sizes: dict[str, int] = {}
    rng, feeds = np.random.default_rng(0), {}
    for name, port in ports.items():
        if port.dtype is None or port.shape is None or port.dtype.kind == "O":
            raise InvalidArgument(
                f"No values can be made up for input {name!r}, a {port.type}. Give them with --input."
            )
        shape = []
        for axis, dim in enumerate(port.shape):
            guess = OPEN_SIZE if axis else 1
            if isinstance(dim, int):
                shape.append(dim)
            else:
                shape.append(sizes.setdefault(dim, guess) if dim else guess)
        numbers = rng.standard_normal(shape) if "float" in port.dtype.name else np.ones(shape)
        feeds[name] = np.asarray(numbers).astype(port.dtype)
    return feeds
