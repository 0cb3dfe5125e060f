"""Close a session's providers, but never under a run."""

from __future__ import annotations

import traceback
import weakref
from collections.abc import Callable
from contextvars import copy_context
from typing import Any, TypeVar

from splice.system.memory import release_memory

Close = Callable[[], object]
Result = TypeVar("Result")


class Lifetime:
    """Knows the line-up in use, those that it replaced, and the runs under way.

    Threads can change a set without a lock.
    """

    def __init__(self) -> None:
        self._runs: set[object] = set()
        self._retired: list[Close] = []
        self._current: list[Close] = []
        self.chores: list[Callable[[], None]] = []
        """What is to be called, once, after the next run."""

    def running(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Call `work` as one run. It must take the session's state itself, so that `close_retired` cannot miss it.

        Wherever Ctrl-C lands, nothing of the run is left: its context variables are a copy's, and it is not counted.
        """
        run, context = object(), copy_context()
        try:
            self._runs.add(run)
            result = context.run(work, *arguments)
            self._runs.discard(run)
            if self._retired:
                self.close_retired()
            if self.chores:
                self._do_chores()
            return result
        except BaseException as error:
            self._runs.discard(run)
            if not isinstance(error, Exception):
                # A context manager that was cut off between its halves puts things back once nothing refers to it.
                context.run(traceback.clear_frames, error.__traceback__)
            self.close_retired()
            raise

    def adopt(self, close: Close) -> None:
        """Retire the line-up in use for another. That one is closed at the latest when the session is collected."""
        self.retire()
        self._current = [weakref.finalize(self, close)]

    def retire(self) -> None:
        """Note that no new run can reach the line-up in use."""
        self._retired, self._current = self._retired + self._current, []

    def close_retired(self) -> None:
        """Close the retired line-ups, if no run is under way. A finalizer works only once, whoever calls it."""
        retired = self._retired
        if retired and not self._runs:
            for close in retired:
                close()
            self._retired = [each for each in self._retired if each not in retired]
            release_memory()

    def _do_chores(self) -> None:
        while self.chores:
            try:
                chore = self.chores.pop()
            except IndexError:  # Another thread has taken it.
                return
            chore()
