"""`SessionOptions.enable_profiling`: a trace of every run, laid out like onnxruntime's."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from splice.runtime.timing import Record
from splice.system.files import atomic_write

MAX_EVENTS = 1_000_000


class Profiler:
    """Gathers the events of one session, and writes them."""

    def __init__(self, prefix: str | os.PathLike[str]) -> None:
        self.start_ns, self._start = time.time_ns(), time.perf_counter()
        self._path = f"{os.fspath(prefix)}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self._events: list[dict[str, Any]] = []

    def now(self) -> float:
        return time.perf_counter() - self._start

    def add(self, category: str, name: str, start: float, seconds: float, **details: Any) -> None:
        if len(self._events) < MAX_EVENTS:
            span = {"ph": "X", "ts": round(start * 1e6), "dur": round(seconds * 1e6)}
            owner = {"pid": os.getpid(), "tid": threading.get_native_id()}
            self._events.append({"cat": category, "name": name, **span, **owner, "args": details})

    def add_run(self, start: float, records: Sequence[Record]) -> None:
        """Add a run. Its kernels are laid end to end, which leaves out the cost of timing them."""
        clock = start
        for provider, timing in records:
            name = f"{next(iter(timing.nodes), timing.name)}_kernel_time"
            details = {"op_name": timing.name, "provider": provider or "transfer", "nodes": list(timing.nodes)}
            self.add("Node", name, clock, timing.seconds, **details, flops=timing.flops, bytes=timing.bytes)
            clock += timing.seconds
        self.add("Session", "model_run", start, clock - start)

    def save(self) -> str:
        with atomic_write(Path(self._path)) as file:
            file.write(("[\n" + ",\n".join(map(json.dumps, self._events)) + "\n]\n").encode())
        return self._path
