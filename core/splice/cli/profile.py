"""`splice profile`: where a run's time goes, as a table and as a trace."""

from __future__ import annotations

import json
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from splice.contract import Timing
from splice.errors import Unsupported
from splice.files import new_file
from splice.plan.steps import Compute, Transfer
from splice.session import InferenceSession
from splice.signature import check_feeds
from splice.wording import listed

Record = tuple[str, Timing]
"""With its provider."""


def measure(session: InferenceSession, feeds: Mapping[str, Any], runs: int) -> list[Record]:
    """Each kernel's median, in running order."""
    session.run(None, feeds)
    engine, rounds = session._open(), list[list[Record]]()
    for _ in range(runs):
        records: list[Record] = []
        timed = [_Timed(step, records) for step in engine._plan.steps]
        replace(engine._plan, steps=timed).run(check_feeds(feeds, engine.inputs, {})[0])  # type: ignore[arg-type]
        rounds.append(records)
    alike = [each for each in rounds if len(each) == len(rounds[0])]
    return [
        (same[0][0], replace(same[0][1], seconds=statistics.median(timing.seconds for _, timing in same)))
        for same in zip(*alike, strict=True)
    ]


class _Timed:
    def __init__(self, step: Transfer | Compute, records: list[Record]) -> None:
        self._step, self._records, self.reads, self.writes = step, records, step.reads, step.writes

    def run(self, inputs: list[Any]) -> Sequence[Any]:
        step, start = self._step, time.perf_counter()
        if isinstance(step, Compute) and (profile := getattr(step.kernel, "profile", None)):
            try:
                outputs, timings = profile(inputs)
                self._records += [(step.member.name, timing) for timing in timings]
                return outputs
            except Unsupported:
                start = time.perf_counter()
        outputs = step.run(inputs)
        if isinstance(step, Transfer):
            size = sum(getattr(each, "nbytes", 0) for each in (*inputs, *outputs)[:1])
            self._records.append(
                ("", Timing(f"To {step.target.name}", [step.tensor], time.perf_counter() - start, 0, size))
            )
            return outputs
        if wait := step.member.device.wait:
            for output in outputs:
                wait(output)
        nodes = step.partition.nodes
        name = listed(dict.fromkeys(node.op_type for node in nodes), 3).replace("'", "")
        self._records.append(
            (step.member.name, Timing(name, [str(n.name) for n in nodes], time.perf_counter() - start))
        )
        return outputs


def table(records: Sequence[Record], top: int) -> Iterator[str]:
    groups: dict[tuple[str, str], list[Timing]] = defaultdict(list)
    for provider, timing in records:
        groups[provider, timing.name].append(timing)
    times = {key: sum(each.seconds for each in group) for key, group in groups.items()}
    total, ranked = sum(times.values()), sorted(times, key=times.__getitem__, reverse=True)
    width = max((len(" ".join(key)) for key in ranked[:top]), default=6)
    yield f"      MS  SHARE  CALLS  GFLOP/S   GB/S  {'KERNEL':{width}}  NODES"
    for key in ranked[:top]:
        group, seconds = groups[key], max(times[key], 1e-9)
        flops, size = (sum(getattr(each, field) for each in group) / seconds / 1e9 for field in ("flops", "bytes"))
        rates = f"{f'{flops:.1f}' if flops else '':>7}  {f'{size:.1f}' if size else '':>5}"
        nodes = listed(dict.fromkeys(node for each in group for node in each.nodes), 2)
        share = f"{seconds * 1e3:8.3f}  {seconds / (total or 1):5.1%}  {len(group):5}"
        yield f"{share}  {rates}  {' '.join(key):{width}}  {nodes}"
    if rest := ranked[top:]:
        yield f"{sum(map(times.__getitem__, rest)) * 1e3:8.3f}  in {len(rest)} other kernels"
    yield f"{total * 1e3:8.3f}  in all, for {len(records)} calls"


def save_trace(records: Sequence[Record], path: Path) -> None:
    """In the Trace Event format, which Perfetto opens."""
    events, clock = [], 0.0
    for provider, timing in records:
        details = {"nodes": list(timing.nodes), "flops": timing.flops, "bytes": timing.bytes}
        span = {"ph": "X", "ts": clock, "dur": timing.seconds * 1e6, "pid": 1, "tid": 1}
        events.append({"name": timing.name, "cat": provider or "transfer", **span, "args": details})
        clock += timing.seconds * 1e6
    with new_file(path) as file:
        file.write(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode())
