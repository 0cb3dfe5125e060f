"""Store a session's plans without delaying an answer: soon after a run, when it closes, or when the program ends."""

from __future__ import annotations

import atexit
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from splice.cache.plain import NotPlain, encoded
from splice.cache.plans import choice_name, plan_state, request_name, saved_kernels
from splice.cache.shelf import Encoded, Shelf
from splice.contract import Kernel
from splice.errors import SpliceError
from splice.runtime.members import Member
from splice.runtime.plan import Choice, Plan, PlannedPartition, PlanRequest
from splice.runtime.ports import Signature
from splice.system.locks import ForkSafeLock
from splice.system.log import Log

DELAY_SECONDS = 1.0  # The next runs often compile more, as a decoder's do, and one write then stores it all.
_POLL_SECONDS = 0.02

_unfinished: set[Writer] = set()


class Writer:
    """`chores` is a list of what the session is to call, and remove, after its next run."""

    def __init__(
        self, shelf: Shelf, signature: Signature, members: Sequence[Member], chores: list[Callable[[], None]], log: Log
    ) -> None:
        self._shelf, self._signature, self._chores, self._log = shelf, signature, chores, log
        self._members = {member.name: member for member in members}
        self._providers = list(self._members)
        self._unsaved: dict[PlanRequest, list[Plan]] = {}  # Each change makes a new list, which tells it from the last.
        self._unwritten: dict[str, Encoded] = {}
        self._saving, self._writing = ForkSafeLock(), ForkSafeLock()
        self._thread: threading.Thread | None = None
        self._closed = False

    def note(self, plan: Plan) -> None:
        """The plan is new, or one of its kernels has more to save. A kernel may be running, so this takes no lock."""
        if not self._closed:
            self._unsaved[plan.request] = [plan]
            self._wake()

    def note_choice(self, request: PlanRequest, choice: Choice) -> None:
        if not self._closed:
            self._unwritten[choice_name(request)] = encoded(choice)
            self._wake()

    def discard(self, plan: Plan) -> None:
        """Forget the plan, and those for its handovers."""
        own = plan.request
        for request in list(self._unsaved):
            if request == own or (request.handover and not own.handover and _is_within(request, own)):
                self._unsaved.pop(request, None)

    def _wake(self) -> None:
        _unfinished.add(self)
        if self._start not in self._chores:
            self._chores.append(self._start)

    def close(self) -> None:
        """Have the providers save their kernels now, before they close. The files are written in the background."""
        self._save()
        self._closed, self._members = True, {}
        with contextlib.suppress(ValueError):
            self._chores.remove(self._start)
        if self._unwritten:
            self._start()
        else:
            _unfinished.discard(self)

    def finish(self) -> None:
        """Store all that is new, now. Raises SpliceError or OSError if that cannot be done."""
        self._save()
        with self._writing:
            plans = dict(self._unwritten)
            try:
                if plans:
                    self._shelf.write(self._signature, self._providers, plans)
            finally:
                _forget(self._unwritten, plans)
                if not self._unsaved and not self._unwritten:
                    _unfinished.discard(self)

    def finish_quietly(self) -> None:
        try:
            self.finish()
        except (SpliceError, OSError, MemoryError) as error:
            self._log(logging.INFO, f"The plan was not stored. {error}")

    def join(self) -> None:
        """Wait for the thread, if the session has closed."""
        if self._closed and self._thread and self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _start(self) -> None:
        if not (self._thread and self._thread.is_alive()):
            # It is no daemon, since a process of multiprocessing's waits for its threads but calls no exit handler.
            self._thread = threading.Thread(target=self._work, name="splice-cache", daemon=False)
            with contextlib.suppress(RuntimeError):  # Python is exiting, or the system has no more threads.
                self._thread.start()

    def _work(self) -> None:
        while self._unsaved or self._unwritten:
            deadline = time.monotonic() + DELAY_SECONDS
            while time.monotonic() < deadline and not self._closed and threading.main_thread().is_alive():
                time.sleep(_POLL_SECONDS)
            self.finish_quietly()

    def _save(self) -> None:
        with self._saving:
            unsaved = dict(self._unsaved)
            try:
                for request, (plan,) in unsaved.items():
                    state = plan_state(plan, self._saved_kernel)
                    kernels = list(saved_kernels(state))
                    if not self._closed and (not kernels or any(each is not None for each in kernels)):
                        self._unwritten[request_name(request)] = encoded(state)
            except (NotPlain, MemoryError) as error:
                self._log(logging.INFO, f"The plan was not stored: {error}.")
            finally:
                _forget(self._unsaved, unsaved)

    def _saved_kernel(self, partition: PlannedPartition, kernel: Kernel) -> Any:
        member = self._members.get(partition.provider)
        if member is None or member.name not in self._shelf.keys.saving:
            return None
        try:
            with member.turn or contextlib.nullcontext():
                saved = member.provider.save(kernel)  # type: ignore[attr-defined]
            encoded(saved)
        except Exception as error:
            if not self._closed:  # The garbage collector may close the session in this very thread.
                problem = f"{type(error).__name__}: {error}"
                self._log(logging.WARNING, f"Provider {member.name!r} could not save a kernel. {problem}")
            return None
        return saved


def _is_within(part: PlanRequest, whole: PlanRequest) -> bool:
    return replace(part, body=(), handover=None, settled=whole.settled) == whole


def _forget(waiting: dict[Any, Any], done: dict[Any, Any]) -> None:
    """Take out what is done, unless something newer has taken its place."""
    for key, item in done.items():
        if waiting.get(key) is item:
            waiting.pop(key, None)


@atexit.register
def finish_all() -> None:
    """Store what any session has not stored yet."""
    for writer in list(_unfinished):
        writer.finish_quietly()
