"""The threads of `run_async`."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from splice.system.imports import importing
from splice.system.locks import ForkSafeLock


class Background:
    """Starts its threads at the first call, and anew in a forked child, which inherits none."""

    def __init__(self) -> None:
        self._executor: list[Any] = []  # None or one. A list, so that the lock need not hold `self`.
        self._lock = ForkSafeLock(in_child=self._executor.clear)

    def submit(self, threads: int, run: Callable[[], list[Any]], answer: Callable[[list[Any], str], object]) -> None:
        """Call `answer` with the results of `run` and "", or with no results and the error's message."""
        with self._lock:
            if not self._executor:
                # Only now is the class imported, which a thread that outlives the main one could not do.
                with importing:
                    from concurrent.futures import ThreadPoolExecutor
                self._executor.append(ThreadPoolExecutor(threads, "splice-async"))
            self._executor[0].submit(_work, run, answer)

    def close(self) -> None:
        """Let the threads end once the work that is queued has been answered."""
        with self._lock:
            self._executor.clear()


def _work(run: Callable[[], list[Any]], answer: Callable[[list[Any], str], object]) -> None:
    try:
        results, error = run(), ""
    except Exception as failure:
        results, error = [], str(failure)
    try:
        answer(results, error)
    except Exception:
        logging.getLogger("splice").exception("The callback of run_async raised.")
