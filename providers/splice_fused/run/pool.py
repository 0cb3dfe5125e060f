"""The thread pool. Workers run native code without the GIL, spin briefly between runs, and then sleep."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import queue
import sys
import threading
from dataclasses import dataclass, field

import numpy as np

from splice import ForkSafeLock
from splice_fused import pages
from splice_fused.native import abi
from splice_fused.native.loader import Native, check_room

_next_core = itertools.count()  # Shared, so that two sessions do not pin their workers to the same cores first.


def _yield_address() -> int:
    """The address of the system's function that lets another thread have this core."""
    function = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class State:
    """What the threads of one run share."""

    def __init__(self, threads: int) -> None:
        self.words = pages.allocate(8 * (abi.CURSORS + threads * abi.LINE)).view(np.int64)
        self.words[abi.THREADS] = threads
        self.words[abi.YIELD] = _yield_address() if threads > 1 else 0
        self.address = pages.address(self.words)


@dataclass
class _Worker:
    """What it takes to wake one worker thread."""

    alarm: queue.SimpleQueue[None] = field(default_factory=queue.SimpleQueue)
    asleep: bool = False


class _Crew:
    """The worker threads of one process, and the state that they share with the caller who holds `busy`."""

    def __init__(self, threads: int, bind: bool, serve: Native) -> None:
        self.pid, self.state = os.getpid(), State(threads)
        self.busy, self._stopped = threading.Lock(), False
        self._starter = threading.get_native_id()
        self._serve = serve
        self._workers = [_Worker() for _ in range(threads - 1)]
        cores = sorted(os.sched_getaffinity(0)) if bind and hasattr(os, "sched_getaffinity") else []
        cores = cores[1:] or cores  # One is left for the caller.
        self._threads = []
        for number, worker in enumerate(self._workers, 1):
            thread = threading.Thread(target=self._work, args=(number, worker), name=f"splice-{number}", daemon=True)
            try:
                check_room()  # `start` waits for ever for a thread that gets its stack, and then no more memory.
                thread.start()
            except (MemoryError, RuntimeError):  # The system has no more threads. The others take over its tasks.
                break
            if thread.native_id == self._starter:
                break
            self._threads.append(thread)
            if cores and thread.native_id:
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(thread.native_id, {cores[next(_next_core) % len(cores)]})

    def _work(self, number: int, worker: _Worker) -> None:
        if threading.get_native_id() == self._starter:  # gevent has made it a greenlet, which would block the caller.
            return
        while not self._stopped:
            self._serve(self.state.address, number)
            worker.asleep = True
            if not self.busy.locked():  # Else a run began while this thread was on its way here, and rang no alarm.
                worker.alarm.get()
            worker.asleep = False

    def wake(self) -> None:
        for worker in self._workers:
            if worker.asleep:
                worker.asleep = False
                worker.alarm.put(None)

    def stop(self) -> None:
        """End the workers, which first finish the current run. In a forked child there are none to end."""
        if self.pid == os.getpid():
            self._stopped = True
            self.state.words[abi.OPEN] = -1  # This ends their spinning, unless a run writes over it.
            for worker in self._workers:
                worker.alarm.put(None)
            for thread in self._threads:
                if thread is not threading.current_thread():  # The garbage collector may close a session anywhere.
                    thread.join()


class Pool:
    """A session's threads.

    One run at a time has the workers. Another that comes meanwhile runs on its own thread, to the same result.
    """

    def __init__(self, threads: int, bind: bool, serve: Native | None) -> None:
        self._threads, self._bind, self._serve = threads, bind, serve
        self._crew = _Crew(threads, bind, serve) if serve and threads > 1 else None
        self._restarting = ForkSafeLock()

    def run(self, function: Native, argument: int, alone: State) -> int:
        """Call `function` with the argument and the threads' state, which is `alone` if no worker takes part."""
        crew = self._crew
        if crew and crew.pid != os.getpid():  # Unlike a fork handler, this also notices a fork made by C code.
            crew = self._restart()
        if crew is None or crew.busy.locked():
            return function(argument, alone.address)
        with crew.busy:  # Ctrl-C can land between `acquire` and `try`, but not here. Rarely, this waits for a run.
            crew.wake()
            return function(argument, crew.state.address)

    def _restart(self) -> _Crew | None:
        """The crew of a forked child. Threads do not survive a fork, so the child's first run starts new ones."""
        with self._restarting:
            if self._crew and self._serve and self._crew.pid != os.getpid():
                self._crew = _Crew(self._threads, self._bind, self._serve)
            return self._crew

    def close(self) -> None:
        crew, self._crew = self._crew, None
        if crew:
            crew.stop()
