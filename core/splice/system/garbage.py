"""Collect garbage at the right times."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_RARELY = 200_000  # New objects between collections.


@contextmanager
def few_collections() -> Iterator[None]:
    """Collect garbage seldom. Nearly all that an import or a new graph makes stays, so collecting is wasted time."""
    before = gc.get_threshold()
    young, _, oldest = before
    changed = 0 < young < _RARELY
    if changed:
        gc.set_threshold(_RARELY, _RARELY, oldest)
    try:
        yield
    finally:
        if changed:
            gc.set_threshold(*before)
