"""Close a session's providers, but never under a run."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from splice.system.memory import release_memory

Close = Callable[[], object]


class Lifetime:
    """Knows the line-up in use, those that it replaced, and the runs under way.

    A run appends to `runs` before it takes the session's state, so that `close_retired` cannot miss it. Afterwards it
    pops, and calls `close_retired` if anything is `retired`. Threads can change a list without a lock.
    """

    def __init__(self) -> None:
        self.runs: list[None] = []
        self.retired: list[Close] = []
        self._current: list[Close] = []

    def adopt(self, close: Close) -> None:
        """Retire the line-up in use for another. That one is closed at the latest when the session is collected."""
        self.retire()
        self._current = [weakref.finalize(self, close)]

    def retire(self) -> None:
        """Note that no new run can reach the line-up in use."""
        self.retired, self._current = self.retired + self._current, []

    def close_retired(self) -> None:
        """Close the retired line-ups, if no run is under way. A finalizer works only once, whoever calls it."""
        retired = self.retired
        if retired and not self.runs:
            for close in retired:
                close()
            self.retired = [each for each in self.retired if each not in retired]
            release_memory()
