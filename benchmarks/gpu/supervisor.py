"""Run jobs side by side, each in a process group of its own, and pause the others while one takes a timing.

No job waits for another, except for a turn, and a turn has a limit. So a job that is slow, crashes or hangs loses only
its own results. The supervisor has one thread, imports no library, and never blocks on a job.
"""

import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu.channel import ASK, BEGIN, FAULT, NOT_RUN, PASSED, RELEASE, RESULT, Result, tail

POLL_SECONDS = 0.05
DUMP_SECONDS = 0.3  # For a job to write its stacks before it is killed.
REAP_SECONDS = 2  # A process that is stuck in the driver may never end.
LOG_LINES = 60

# faulthandler writes the innermost frame first, so the start of each stack is what counts.
_FRAME = r'  File "[^"]*", line \d+ in .*\n'
_LOG_NOISE = re.compile(rf"((?:{_FRAME}){{14}})(?:{_FRAME})+|Extension modules: .*")


@dataclass(frozen=True)
class Job:
    """A call of a function in a process of its own."""

    name: str
    task: str
    """"module.function" in this package. It is called with a `Channel` and the arguments."""
    arguments: Mapping[str, Any]
    results: Sequence[str]
    """The names of those that it owes."""
    after: str | None = None
    """A result that must have passed before it starts."""
    slots: int = 1


class Limits(NamedTuple):
    """The seconds after which a job counts as hung."""

    silence: float = 240  # Without a message, pauses aside. The slowest compilation must fit.
    turn: float = 15


class Spent(NamedTuple):
    """A job's time, in seconds."""

    job: str
    start: float
    wall: float
    paused: float
    ending: str
    stack: str = ""
    """Where it stood, if the deadline ended it."""


class _Process:
    """A job that has started."""

    def __init__(self, job: Job, root: Path, folder: Path, log: Path, environment: Mapping[str, str]) -> None:
        self.job, self.start, self._log = job, time.monotonic(), log
        self.step: str | None = None
        self.silent = self.paused = 0.0
        self.connected, self._unread = True, b""
        self.connection, theirs = socket.socketpair()
        self.connection.setblocking(False)
        arguments = [str(theirs.fileno()), str(folder), job.task, json.dumps(job.arguments)]
        with theirs, log.open("wb") as output:
            self.popen = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.gpu.worker", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=root,
                env=environment,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def messages(self) -> list[Any]:
        """Those that have arrived whole. The job may have been paused in the middle of one."""
        with suppress(BlockingIOError, ConnectionError):
            while data := self.connection.recv(1 << 16):
                self._unread += data
            self.connected = False
        *whole, self._unread = self._unread.split(b"\n")
        return list(map(json.loads, whole))

    def signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS raises the second for a group of zombies.
            os.killpg(self.popen.pid, number)

    def log_tail(self) -> str:
        return tail(_LOG_NOISE.sub(r"\1", self._log.read_text(errors="replace")), LOG_LINES)


class Supervisor:
    """It gathers `results`, in which each job's are present in the end, whatever became of it."""

    def __init__(self, root: Path, folder: Path, deadline: float, limits: Limits | None = None) -> None:
        """`deadline` is a reading of `time.monotonic`."""
        self.results: dict[str, Result] = {}
        self.spent: list[Spent] = []
        self.interrupted = False
        self._root, self._folder, self._deadline, self._limits = root, folder, deadline, limits or Limits()
        self._start = time.monotonic()
        self._running: list[_Process] = []
        self._killed: list[_Process] = []
        self._asking: list[_Process] = []
        self._alone: _Process | None = None

    def interrupt(self) -> None:
        """End as at the deadline. A signal handler may call this."""
        self.interrupted = True

    def run(self, jobs: Sequence[Job], slots: int, environment: Mapping[str, str]) -> None:
        waiting, last = list(jobs), time.monotonic()
        try:
            while (waiting or self._running) and last < self._deadline and not self.interrupted:
                if not self._alone:
                    self._start_jobs(waiting, slots, environment)
                    self._give_turn()
                select.select([each.connection for each in self._running if each.connected], [], [], POLL_SECONDS)
                now = time.monotonic()
                self._count(now - last)
                last = now
                for process in list(self._running):
                    self._attend(process)
        finally:
            self._stop(waiting, "the run was interrupted" if self.interrupted else "the time ran out")

    def _start_jobs(self, waiting: list[Job], slots: int, environment: Mapping[str, str]) -> None:
        for job in list(waiting):
            if job.after and job.after not in self.results:
                continue
            if job.after and self.results[job.after].status != PASSED:
                self._leave_out(job, f"{job.after} failed")
            elif self._running and sum(each.job.slots for each in self._running) + job.slots > slots:
                return
            else:
                log = self._folder / f"{len(self.spent) + len(self._running)}.log"
                try:
                    self._running.append(_Process(job, self._root, self._folder, log, environment))
                except OSError as error:
                    self.results[job.name] = Result(job.name, FAULT, f"it could not start: {error}")
                    self._leave_out(job, "its job could not start")
            waiting.remove(job)

    def _give_turn(self) -> None:
        if self._asking:
            self._alone = self._asking.pop(0)
            for process in self._running:
                if process is not self._alone:
                    process.signal_group(signal.SIGSTOP)
            with suppress(OSError):  # If it has died, `_attend` finds that out.
                self._alone.connection.send(b"!")

    def _end_turn(self) -> None:
        self._alone = None
        for process in self._running:
            process.signal_group(signal.SIGCONT)

    def _count(self, seconds: float) -> None:
        for process in self._running:
            if self._alone in (None, process):
                process.silent += seconds
            else:
                process.paused += seconds

    def _attend(self, process: _Process) -> None:
        status = process.popen.poll()  # First, so that no last message is missed.
        self._read(process)
        limit = self._limits.turn if process is self._alone else self._limits.silence
        if status == 0:
            self._remove(process, "done", "its job ended early")
        elif status is not None:
            self._fail(process, f"crashed with {signal.strsignal(-status) if status < 0 else f'status {status}'}")
        elif process.silent > limit:
            _dump_stacks([process])
            self._fail(process, f"hung for {limit:g} s")

    def _read(self, process: _Process) -> None:
        for kind, value in process.messages():
            process.silent = 0
            if kind == BEGIN:
                process.step = value
            elif kind == RESULT:
                self.results[value["name"]] = Result(**value)
            elif kind == ASK:
                self._asking.append(process)
            elif kind == RELEASE:
                self._end_turn()

    def _fail(self, process: _Process, ending: str) -> None:
        name = process.step or process.job.name
        self.results.setdefault(name, Result(name)).fail(f"the process {ending}", process.log_tail())
        self._remove(process, ending, f"its job {ending}")

    def _remove(self, process: _Process, ending: str, reason: str, stack: str = "") -> None:
        """`ending` is for the table of jobs, and `reason` for the results that the job still owes."""
        process.signal_group(signal.SIGKILL)  # A job that has ended may have left processes behind, too.
        process.connection.close()
        self._running.remove(process)
        self._killed.append(process)
        if process in self._asking:
            self._asking.remove(process)
        if process is self._alone:
            self._end_turn()
        self._leave_out(process.job, reason)
        now, name = time.monotonic(), process.job.name
        self.spent.append(Spent(name, process.start - self._start, now - process.start, process.paused, ending, stack))
        faults = sum(self.results[each].status == FAULT for each in process.job.results)
        with suppress(OSError):
            print(f"{now - self._start:4.0f} s  {name}: {ending}{f', faults: {faults}' if faults else ''}", flush=True)

    def _leave_out(self, job: Job, reason: str) -> None:
        for name in job.results:
            self.results.setdefault(name, Result(name, NOT_RUN, reason))

    def _stop(self, waiting: Sequence[Job], reason: str) -> None:
        self._end_turn()
        _dump_stacks(self._running)
        for process in self._running:  # Before anything that might raise.
            process.signal_group(signal.SIGKILL)
        for process in list(self._running):
            self._read(process)
            self._remove(process, "stopped", reason, process.log_tail())
        for job in waiting:
            self._leave_out(job, reason)
        until = time.monotonic() + REAP_SECONDS
        while self._killed:
            with suppress(subprocess.TimeoutExpired):
                self._killed.pop().popen.wait(max(until - time.monotonic(), 0))


def _dump_stacks(processes: Sequence[_Process]) -> None:
    for process in processes:
        process.popen.send_signal(signal.SIGUSR1)
    if processes:
        time.sleep(DUMP_SECONDS)
