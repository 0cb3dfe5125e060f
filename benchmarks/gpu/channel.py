"""A job's connection to the supervisor. Each message is a line of JSON: its kind, and a value."""

import json
import socket
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

PASSED, FAULT, NOT_RUN = "passed", "fault", "not run"
BEGIN, RESULT, ALIVE, ASK, RELEASE = "begin", "result", "alive", "ask", "release"
MAX_LINES, MAX_COLUMNS = 30, 700


@dataclass
class Result:
    """What came of a check, an export or a timing."""

    name: str
    status: str = PASSED
    summary: str = ""
    """One line."""
    detail: str = ""
    """The end of a traceback or of a log."""
    ms: float | None = None
    error: float | None = None
    seconds: float | None = None
    """The time that it took as a whole, with loading, compiling and pauses."""
    facts: dict[str, Any] = field(default_factory=dict)

    def fail(self, summary: str, detail: str = "") -> None:
        """Note a fault, beside any before it."""
        if self.status == FAULT:
            summary, detail = f"{self.summary}; {summary}", f"{self.detail}\n\n{detail}".strip()
        self.status, self.summary, self.detail = FAULT, " ".join(summary.split()), detail


def tail(text: str, lines: int = MAX_LINES) -> str:
    return "\n".join(line[:MAX_COLUMNS] for line in text.rstrip().splitlines()[-lines:])


class Channel:
    """The job's end of the connection. `folder` is the temporary one that all jobs share."""

    def __init__(self, connection: socket.socket, folder: Path) -> None:
        self._connection, self.folder = connection, folder

    def send(self, kind: str, value: object = None) -> None:
        self._connection.sendall(json.dumps([kind, value]).encode() + b"\n")

    def report(self, result: Result) -> None:
        """Send a result. It replaces an earlier one of its name."""
        self.send(RESULT, asdict(result))

    @contextmanager
    def step(self, name: str) -> Iterator[Result]:
        """A result to fill in, which is sent at the end of the block. An exception becomes its fault."""
        result, start = Result(name), time.monotonic()
        self.send(BEGIN, name)
        try:
            yield result
        except Exception as error:
            result.fail(f"{type(error).__name__}: {error}"[:MAX_COLUMNS], tail(traceback.format_exc()))
        result.seconds = time.monotonic() - start
        self.report(result)
        self.send(BEGIN, None)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Wait for a turn, during which all other jobs are paused. The block must be short."""
        self.send(ASK)
        if not self._connection.recv(1):
            raise SystemExit("The supervisor has gone.")
        try:
            yield
        finally:
            self.send(RELEASE)
