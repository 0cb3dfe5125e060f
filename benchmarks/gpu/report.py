"""The report in Markdown, and its compact form for the terminal."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten

from benchmarks.gpu.channel import FAULT, NOT_RUN, PASSED, Result
from benchmarks.gpu.plan import BATCHES, COMPILED, EAGER, ENGINES, ERROR_LIMITS, MACHINE, PEER, SPLICE, Line, Plan
from benchmarks.gpu.supervisor import Spent

EAGER_TARGET, COMPILED_TARGET = 1.5, 0.9  # At the small batch, and at the large one.
MAX_PRINTED_FAULTS, MAX_PRINTED_COLUMNS = 8, 300

_METHOD = """\
A latency is the median wall time of one call and a synchronisation, after warming up, while all other jobs are paused.
Inputs and outputs stay on the device. Splice takes and gives float32 at every precision; PyTorch's module and inputs
are converted beforehand, with channels last. TF32 is off except under `tf32`. torch.compile has its default mode and
static shapes. A ratio is PyTorch's latency over the line's, at equal precision, so above 1 is faster.

The error is the RMS of the difference from eager float32 PyTorch, as a share of that answer's RMS. It is the largest
of four runs, the last on new values. Splice's limits are {limits}."""
_ON_THE_CPU = """\
On the CPU the models are tiny and run on one thread, so the figures show only that the command works. Compiling is
timed only at the first precision and the larger batch, and gives scalar code. There are no CUDA graphs and no TF32."""


@dataclass(frozen=True)
class Report:
    plan: Plan
    results: Mapping[str, Result]
    spent: Sequence[Spent]
    seconds: float

    def write(self, path: Path) -> None:
        """Write the whole report, so that the file is never seen in part."""
        sections = [
            "# The torch provider on " + ("a GPU" if self.plan.device == "cuda" else "the CPU"),
            self._heading(),
            _section("Checks", self._checks()),
            _section("Targets", self._targets()),
            _section("Timings", self._method(), self._latencies(), self._lines()) if self._timed() else "",
            _section("Faults", *self._faults()),
            _section("Not run", "\n".join(self._not_run())),
            _section("Jobs", self._jobs(), *self._stacks()),
        ]
        partial = path.with_name(f".{path.name}.{os.getpid()}")
        partial.write_text(_joined(sections) + "\n", encoding="utf-8")
        partial.replace(path)

    def compact(self) -> str:
        faults = [
            shorten(f"- FAULT in {_names(group)}: {summary}", MAX_PRINTED_COLUMNS)
            for summary, group in self._by_summary(FAULT).items()
        ]
        not_run = [shorten(line, MAX_PRINTED_COLUMNS) for line in self._not_run()]
        problems = "\n".join(faults[:MAX_PRINTED_FAULTS] + not_run[:MAX_PRINTED_FAULTS])
        return _joined([self._latencies(), self._targets(), self._checks(), problems, self._heading()])

    def _heading(self) -> str:
        statuses = [result.status for result in self.results.values()]
        faults, not_run = statuses.count(FAULT), statuses.count(NOT_RUN)
        verdict = "Failed" if faults else "Incomplete" if not_run else "Clean"
        counts = f"passed: {statuses.count(PASSED)}, faults: {faults}, not run: {not_run}"
        machine = self.results.get(MACHINE, Result(MACHINE))
        versions = ", ".join(f"{name} {version}" for name, version in machine.facts.get("versions", {}).items())
        hardware = f"{machine.summary}. {versions}." if machine.facts.get("slots") else versions
        return _joined([f"**{verdict}** after {self.seconds:.0f} s; {counts}.", hardware])

    def _checks(self) -> str:
        names = [name for job in self.plan.check_jobs() for name in job.results]
        names += [f"export {model}" for model in self.plan.models]
        results = [self.results[name] for name in names if name in self.results]
        rows = [[each.name, each.status, _number(each.seconds, ".0f"), shorten(each.summary, 120)] for each in results]
        return _table(["Check", "Result", "Seconds", "Summary"], rows)

    def _timed(self) -> list[Line]:
        return [line for line in self.plan.lines() if line.name in self.results]

    def _method(self) -> str:
        limits = ", ".join(f"{limit:.0e} for {name}" for name, limit in ERROR_LIMITS.items())
        has_peer = self.results[MACHINE].facts["has_peer"]
        peer = "runs the file as it is, in float32" if has_peer else "is not installed for this device"
        return _joined([_METHOD.format(limits=limits), _ON_THE_CPU * (self.plan.device == "cpu"), f"{PEER} {peer}."])

    def _ms(self, line: Line) -> float | None:
        """The latency of a line that has passed. A wrong answer wins no race."""
        result = self.results.get(line.name)
        return result.ms if result and result.status == PASSED else None

    def _speed(self, line: Line, baseline: str) -> float | None:
        ours, theirs = self._ms(line), self._ms(line._replace(engine=baseline))
        return theirs / ours if ours and theirs else None

    def _targets(self) -> str:
        small, large = BATCHES[self.plan.device]
        rows = [
            [
                model,
                precision,
                self._best(model, precision, small, EAGER, EAGER_TARGET),
                self._best(model, precision, large, COMPILED, COMPILED_TARGET),
            ]
            for model, precision in dict.fromkeys((line.model, line.precision) for line in self._timed())
        ]
        against_eager = f"Best against {EAGER}, batch {small} (target {EAGER_TARGET})"
        against_compiled = f"Best against {COMPILED}, batch {large} (target {COMPILED_TARGET})"
        return _table(["Model", "Precision", against_eager, against_compiled], rows)

    def _best(self, model: str, precision: str, batch: int, baseline: str, target: float) -> str:
        speeds = {engine: self._speed(Line(model, precision, batch, engine), baseline) for engine in SPLICE}
        known = [(speed, engine) for engine, speed in speeds.items() if speed]
        if not known:
            return "-"
        speed, engine = max(known)
        return f"{speed:.2f} {'met' if speed >= target else 'MISSED'}, {engine}"

    def _latencies(self) -> str:
        """One row for each model, precision and batch, with a column for each engine."""

        def cell(line: Line) -> str:
            result = self.results.get(line.name)
            return "-" if not result else _number(result.ms, ".3f") if result.status == PASSED else result.status

        timed = self._timed()
        engines = [engine for engine in ENGINES if any(line.engine == engine for line in timed)]
        rows = [
            [" ".join(map(str, case)), *(cell(Line(*case, engine)) for engine in engines)]
            for case in dict.fromkeys(line[:3] for line in timed)
        ]
        return _table(["Latency in ms", *(engine.replace("splice+", "+") for engine in engines)], rows)

    def _lines(self) -> str:
        rows = []
        for line in self._timed():
            result = self.results[line.name]
            ratios = [_number(self._speed(line, baseline), ".2f") for baseline in (EAGER, COMPILED)]
            figures = [_number(result.ms, ".3f"), _number(result.error, ".1e"), *ratios, _number(result.seconds, ".0f")]
            rows.append([*map(str, line), *figures, result.status])
        titles = [
            "Model",
            "Precision",
            "Batch",
            "Engine",
            "ms",
            "Error",
            "To eager",
            "To compiled",
            "Seconds",
            "Result",
        ]
        return _table(titles, rows)

    def _by_summary(self, status: str) -> dict[str, list[Result]]:
        groups = defaultdict(list)
        for result in self.results.values():
            if result.status == status:
                groups[result.summary].append(result)
        return groups

    def _faults(self) -> Iterator[str]:
        for summary, group in self._by_summary(FAULT).items():
            yield f"### {'; '.join(result.name for result in group)}\n\n{summary}"
            yield from map(_code, dict.fromkeys(result.detail for result in group if result.detail))

    def _not_run(self) -> Iterator[str]:
        for reason, group in self._by_summary(NOT_RUN).items():
            yield f"- Not run: {_names(group)}, because {reason}"

    def _jobs(self) -> str:
        rows = [
            [each.job, f"{each.start:.0f}", f"{each.wall:.0f}", f"{each.paused:.0f}", each.ending]
            for each in sorted(self.spent, key=lambda each: each.start)
        ]
        return _table(["Job", "Started at", "Seconds", "Of these paused", "Ending"], rows)

    def _stacks(self) -> list[str]:
        return [f"### Where {each.job} stood\n\n{_code(each.stack)}" for each in self.spent if each.stack]


def _names(group: Sequence[Result]) -> str:
    return group[0].name + (f" and {len(group) - 1} more" if len(group) > 1 else "")


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _code(text: str) -> str:
    return f"````\n{text}\n````"


def _joined(paragraphs: Iterable[str]) -> str:
    return "\n\n".join(filter(None, paragraphs))


def _section(title: str, *paragraphs: str) -> str:
    return _joined([f"## {title}", *paragraphs]) if any(paragraphs) else ""


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table whose columns line up in a terminal too. The last is not padded, since it may be long."""
    if not rows:
        return ""
    cells = [[cell.replace("|", r"\|") for cell in row] for row in (titles, *rows)]
    widths = [*(max(map(len, column)) for column in list(zip(*cells, strict=True))[:-1]), len(titles[-1])]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)
