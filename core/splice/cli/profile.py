"""`splice profile`: where a run's time goes, as a table and as a trace."""

from __future__ import annotations

import json
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from splice.contract import Timing
from splice.report.fallback import measured_to_dominate
from splice.runtime.supervision import supervised
from splice.runtime.timing import Record, Stopwatch
from splice.session import InferenceSession
from splice.system.files import atomic_write
from splice.system.wording import listed


def measure(session: InferenceSession, feeds: Mapping[str, Any], runs: int) -> list[Record]:
    """Each kernel's median time over several runs, in running order."""
    session.run(None, feeds)
    rounds = []
    for _ in range(runs):
        stopwatch = Stopwatch()
        with supervised(None, stopwatch):
            session.run(None, feeds)
        rounds.append(stopwatch.records)
    alike = [each for each in rounds if len(each) == len(rounds[0])]
    medians = []
    for calls in zip(*alike, strict=True):
        provider, first = calls[0]
        medians.append((provider, replace(first, seconds=statistics.median(timing.seconds for _, timing in calls))))
    return medians


def table(records: Sequence[Record], top: int) -> Iterator[str]:
    """The lines of a table of the `top` slowest kernels. Calls of one name are added up."""
    groups: dict[tuple[str, str], list[Timing]] = defaultdict(list)
    for provider, timing in records:
        groups[provider, timing.name].append(timing)
    times = {key: sum(each.seconds for each in group) for key, group in groups.items()}
    total, ranked = sum(times.values()), sorted(times, key=times.__getitem__, reverse=True)
    width = max((len(" ".join(key)) for key in ranked[:top]), default=6)
    yield f"      MS  SHARE  CALLS  GFLOP/S   GB/S  {'KERNEL':{width}}  NODES"
    for key in ranked[:top]:
        group, seconds = groups[key], max(times[key], 1e-9)
        flops, size = sum(each.flops for each in group), sum(each.bytes for each in group)
        rates = f"{_rate(flops, seconds):>7}  {_rate(size, seconds):>5}"
        nodes = listed(dict.fromkeys(node for each in group for node in each.nodes), 2)
        share = f"{seconds * 1e3:8.3f}  {seconds / (total or 1):5.1%}  {len(group):5}"
        yield f"{share}  {rates}  {' '.join(key):{width}}  {nodes}"
    if rest := ranked[top:]:
        yield f"{sum(map(times.__getitem__, rest)) * 1e3:8.3f}  in {len(rest)} other kernels"
    yield f"{total * 1e3:8.3f}  in all, for {len(records)} calls"


def remarks(session: InferenceSession, records: Sequence[Record]) -> list[str]:
    """The lines that follow the table."""
    opened = session._open()
    remark = measured_to_dominate(
        records, opened.engine.current.plan, [member.name for member in opened.lineup.members]
    )
    return ["", remark] if remark else []


def _rate(count: float, seconds: float) -> str:
    """Billions per second, or the empty string if nothing was counted."""
    return f"{count / seconds / 1e9:.1f}" if count else ""


def save_trace(records: Sequence[Record], path: Path) -> None:
    """Write the records in the Trace Event format, which Perfetto opens."""
    events, clock = [], 0.0
    for provider, timing in records:
        details = {"nodes": list(timing.nodes), "flops": timing.flops, "bytes": timing.bytes}
        span = {"ph": "X", "ts": clock, "dur": timing.seconds * 1e6, "pid": 1, "tid": 1}
        events.append({"name": timing.name, "cat": provider or "transfer", **span, "args": details})
        clock += timing.seconds * 1e6
    with atomic_write(path) as file:
        file.write(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode())
