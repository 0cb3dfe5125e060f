"""Imports that wait until a module is needed."""

from __future__ import annotations

import importlib
import sys
import time
from types import ModuleType

from splice.system.garbage import few_collections
from splice.system.locks import ForkSafeLock

IMPORTED_AT = time.time()
"""When this process imported Splice."""

# Two threads that import a package's modules at once can each see the other's half made, and a child that is forked
# meanwhile would wait for ever for the import's lock.
importing = ForkSafeLock(delays_forks=True)


def imported(name: str) -> ModuleType:
    """A module of the core or of a library. Not a plugin: a thread that imports it too would need this lock."""
    with importing:
        if name in sys.modules:  # Some callers ask once for each node.
            return importlib.import_module(name)
        with few_collections():
            return importlib.import_module(name)
