"""Each operator alone, on the default providers beside onnxruntime at one thread, worst first.

python -m benchmarks.operators [OP...] [--markdown]
"""

import argparse
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi._pybind_state import get_all_opkernel_def

import splice
from benchmarks.operator_cases import CASES, LEFT_OUT
from benchmarks.operator_cases.case import PREFIXES, Case, Draw
from splice.operators.contrib import CONTRIB_SCHEMAS

TURNS = 5
TURN_SECONDS = 0.003  # Short, so that some turn escapes the machine's other work.
TOLERANCE = 1e-4  # Of the largest expected value.


@dataclass(frozen=True)
class Race:
    """Seconds per run on each engine."""

    ours: float
    theirs: float
    providers: str
    agrees: bool

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


@dataclass(frozen=True)
class Row:
    name: str
    small: Race
    realistic: Race


def race(case: Case, realistic: bool) -> Race:
    model, feeds = case.build(Draw(realistic))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    theirs = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    ours = splice.InferenceSession(model, splice.SessionOptions(intra_op_num_threads=1))
    agrees = agree(ours.run(None, feeds), theirs.run(None, feeds), case.slack)
    our_turns, their_turns = [], []
    for _ in range(TURNS):
        our_turns.append(best_time(lambda: ours.run(None, feeds)))
        their_turns.append(best_time(lambda: theirs.run(None, feeds)))
    providers = dict.fromkeys(each["provider"] for each in ours.explain().to_dict()["partitions"])
    return Race(min(our_turns), min(their_turns), "+".join(providers) or "none", agrees)


def best_time(run: Callable[[], object]) -> float:
    """The shortest run of one turn."""
    best, deadline = math.inf, time.perf_counter() + TURN_SECONDS
    while True:
        start = time.perf_counter()
        run()
        end = time.perf_counter()
        best = min(best, end - start)
        if end > deadline:
            return best


def agree(ours: Any, theirs: Any, slack: float) -> bool:
    """Whether two results match: floats to TOLERANCE, all else exactly, and any number to within `slack`."""
    if isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and agree([ours[key] for key in theirs], list(theirs.values()), slack)
    if isinstance(theirs, list):
        return len(ours) == len(theirs) and all(agree(*pair, slack) for pair in zip(ours, theirs, strict=True))
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if theirs.dtype.kind == "f":
        slack = max(slack, TOLERANCE * float(np.abs(theirs[np.isfinite(theirs)]).max(initial=0)))
    if not slack:
        return np.array_equal(ours, theirs)
    return slack == math.inf or np.allclose(ours, theirs, rtol=0, atol=slack, equal_nan=True)


def without_a_case() -> list[str]:
    """The operators that both engines run, but that have neither a case nor a reason to have none."""
    shared = {
        PREFIXES[kernel.domain] + kernel.op_name
        for kernel in get_all_opkernel_def()
        if kernel.provider == "CPUExecutionProvider"
        and (onnx.defs.has(kernel.op_name, kernel.domain) or (kernel.domain, kernel.op_name) in CONTRIB_SCHEMAS)
    }
    return sorted(shared - {case.operator for case in CASES} - LEFT_OUT.keys())


def table(rows: Sequence[Row]) -> Iterator[str]:
    yield f"{'':42}{'REALISTIC':>32}{'SMALL':>27}"
    yield f"{'OPERATOR':42}   RATIO   SPLICE us      ORT us    RATIO SPLICE us  ORT us  PROVIDER"
    for row in rows:
        large, small = row.realistic, row.small
        yield (
            f"{row.name:42}{large.ratio:8.2f}{large.ours * 1e6:12.0f}{large.theirs * 1e6:12.0f}"
            f"{small.ratio:9.2f}{small.ours * 1e6:10.0f}{small.theirs * 1e6:8.0f}  {large.providers}"
            + ("" if large.agrees and small.agrees else "  THE ANSWERS DIFFER")
        )


def markdown(rows: Sequence[Row]) -> Iterator[str]:
    """A table of the cases that are slower than onnxruntime at the realistic size."""
    yield "| Operator | Provider | Splice, µs | onnxruntime, µs | Over onnxruntime |"
    yield "|---|---|---|---|---|"
    for row in rows:
        large = row.realistic
        if large.ratio < 1:
            times = f"{large.ours * 1e6:,.0f} | {large.theirs * 1e6:,.0f}"
            yield f"| {row.name} | {large.providers} | {times} | {large.ratio:.2f} |"


def summary(rows: Sequence[Row]) -> str:
    large, small = np.array([[row.realistic.ratio, row.small.ratio] for row in rows]).T
    return (
        f"{len(rows)} cases. Geometric means: {np.exp(np.log(large).mean()):.2f} at the realistic size and "
        f"{np.exp(np.log(small).mean()):.2f} at the small one. At the realistic size {(large < 1).sum()} are under 1.0 "
        f"and {(large < 0.5).sum()} under 0.5."
    )


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the sweep. The exit status is 1 if a case fails or its answers differ."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", metavar="OP", help="such as Conv, ml.Scaler or ms.Attention")
    parser.add_argument("--markdown", action="store_true", help="print only the cases under 1.0, as Markdown")
    options = parser.parse_args(arguments)
    if unknown := set(options.operators) - {case.operator for case in CASES}:
        parser.error(f"no case for {', '.join(sorted(unknown))}")

    rows, faults = [], []
    for case in CASES:
        if options.operators and case.operator not in options.operators:
            continue
        try:
            rows.append(Row(case.name, race(case, realistic=False), race(case, realistic=True)))
        except Exception as error:  # onnxruntime's errors have no base of their own.
            faults.append(f"{case.name} failed: {error}")
    faults += [f"{row.name}: the answers differ" for row in rows if not (row.small.agrees and row.realistic.agrees)]
    rows.sort(key=lambda row: row.realistic.ratio)

    if rows:
        print(*(markdown(rows) if options.markdown else table(rows)), "", summary(rows), sep="\n")
    if not options.operators:
        for reason in dict.fromkeys(LEFT_OUT.values()):
            print(f"Left out ({reason}): {', '.join(name for name in LEFT_OUT if LEFT_OUT[name] == reason)}")
    print(f"Without a case: {', '.join(without_a_case()) or 'none'}", *faults, sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
