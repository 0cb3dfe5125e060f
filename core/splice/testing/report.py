"""What the kit found."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

FORMAT_VERSION = 1
MAX_SHOWN = 5  # Failures per operator.


@dataclass(frozen=True)
class Failure:
    """A case that the provider failed, and how."""

    operator: str
    case: str
    kind: str
    """One of: wrong value, wrong shape, wrong type, error, changed input, reused output, changed graph, kept state,
    strided input, unsafe in threads, device, crash, hang, bad case or nothing claimed."""
    detail: str
    saved: str | None = None
    """The folder with its model and feeds."""

    def __str__(self) -> str:
        return f"{self.case}: {self.kind}: {self.detail}" + (f"\n    saved in {self.saved}" if self.saved else "")


@dataclass
class Row:
    counts: Counter[str] = field(default_factory=Counter)
    types: dict[str, None] = field(default_factory=dict)
    opsets: set[int] = field(default_factory=set)


_COLUMNS = ("passed", "failed", "declined", "skipped")


class Report:
    """The counts of cases by operator, and the failures. Print it, or take `to_dict()`."""

    def __init__(self, provider: str) -> None:
        self.provider = provider
        self.failures: list[Failure] = []
        self._rows: dict[str, Row] = defaultdict(Row)

    @property
    def passed(self) -> bool:
        """Whether no case failed. A declined case is no failure."""
        return not self.failures

    def to_dict(self) -> dict[str, Any]:
        """The whole report as plain data, as `splice conform --json` writes it."""
        operators = {
            name: {**{c: row.counts[c] for c in _COLUMNS}, "types": list(row.types), "opsets": sorted(row.opsets)}
            for name, row in sorted(self._rows.items())
        }
        return {
            "version": FORMAT_VERSION,
            "provider": self.provider,
            "passed": self.passed,
            "operators": operators,
            "failures": list(map(asdict, self.failures)),
        }

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        rows = {name: row for name, row in sorted(self._rows.items()) if row.counts["passed"] or row.counts["failed"]}
        width = max(map(len, ["OPERATOR", *rows]))
        yield f"{'OPERATOR':{width}}  PASSED  FAILED  DECLINED  GENERATED CASES THAT PASSED"
        for name, row in rows.items():
            opsets = f"; opsets {', '.join(map(str, sorted(row.opsets)))}" if row.opsets else ""
            counts = "{passed:8}{failed:8}{declined:10}".format_map(row.counts)
            yield f"{name:{width}}{counts}  {' '.join(row.types)}{opsets}".rstrip()
        shown = Counter[str]()
        for failure in self.failures:
            shown[failure.operator] += 1
            if shown[failure.operator] <= MAX_SHOWN:
                yield f"\nFAILED {failure}"
        if hidden := sum(max(count - MAX_SHOWN, 0) for count in shown.values()):
            yield f"\n{hidden} more failures are not shown."
        total = sum((row.counts for row in self._rows.values()), Counter[str]())
        skipped = f", {total['skipped']} skipped after crashes or hangs" if total["skipped"] else ""
        yield (
            f"\n{self.provider} {'conforms' if self.passed else 'does not conform'}: {total['passed']} cases passed, "
            f"{len(self.failures)} failed, {total['declined']} declined{skipped}."
        )
