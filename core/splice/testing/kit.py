"""Deal the cases out to workers, and gather the verdicts."""

from __future__ import annotations

import os
import queue
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from splice.contract import ProviderSpec
from splice.errors import InvalidArgument
from splice.system.locks import ForkSafeLock
from splice.system.machine import usable_cores
from splice.system.wording import suggestion
from splice.testing.case import GRAPHS, Case, load_cases, save_case
from splice.testing.generated import Family, families
from splice.testing.random_graph import RandomGraph
from splice.testing.recipes import Draw
from splice.testing.report import Failure, Report
from splice.testing.standard import standard_cases
from splice.testing.trial import DECLINED, PASSED, Verdict, try_case, try_device
from splice.testing.worker import Worker
from splice.testing.written import pattern_cases, quantised_cases

DEVICE, PROVIDER = "(device)", "(provider)"
RANDOM_GRAPHS = 40
MAX_WORKERS = 4
MAX_UNCLAIMED = 3  # A large graph is not even offered if more of its operators than this were declined on their own.
# Each death costs a restart or a timeout, so after these the remaining cases are skipped.
MAX_DEATHS_PER_OPERATOR, MAX_DEATHS = 2, 8

PathArgument = str | os.PathLike[str]


def conform(
    provider: str | ProviderSpec,
    *,
    options: Mapping[str, Any] | None = None,
    operators: Iterable[str] | None = None,
    cases: PathArgument | None = None,
    failures: PathArgument | None = None,
    timeout: float = 20,
    plugins_file: PathArgument | None = None,
) -> Report:
    """Test all that the provider claims, with fallback off.

    operators: only these rows of the table.
    cases: a folder of further cases, as for a custom operator.
    failures: the folder in which to save each failure as a case.
    timeout: the seconds after which a case counts as a hang.
    """
    if not timeout > 0:
        raise InvalidArgument(f"timeout must be a positive number of seconds, but is {timeout!r}.")
    own = load_cases(Path(cases)) if cases else []
    with ExitStack() as stack:
        workers = []
        for _ in range(min(usable_cores(), MAX_WORKERS)):
            worker = Worker((provider, dict(options or {}), plugins_file), timeout)
            stack.callback(worker.stop)
            workers.append(worker)
        run = _Run(provider if isinstance(provider, str) else provider.name, workers, failures)
        if verdict := workers[0].wait_until_ready():
            run.record(PROVIDER, "starting it", verdict)
        else:
            run.everything(own, None if operators is None else set(operators))
    return run.report


class _Run:
    """One run of the kit. It has a thread for each worker, and all of them write to one report."""

    def __init__(self, name: str, workers: Sequence[Worker], failures: PathArgument | None) -> None:
        self.report = Report(name)
        self._folder = failures
        self._count = len(workers)
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in workers:
            self._idle.put(worker)
        self._lock = ForkSafeLock()
        self._deaths = Counter[str]()
        self._compiled: set[str] = set()
        self._types: dict[str, np.dtype[Any]] = {}
        self._stopped = False

    def everything(self, own: Sequence[Case], wanted: set[str] | None) -> None:
        def chosen(operator: str) -> bool:
            return wanted is None or operator in wanted

        pool = ThreadPoolExecutor(self._count)

        def deal(work: Callable[[Any], object], items: Iterable[Any]) -> list[Any]:
            return [pool.submit(work, item) for item in items]

        try:
            # The workers start on the generated cases while onnx makes its own, which takes seconds.
            jobs = deal(self._family, (family for family in families() if chosen(family.operator)))
            listed = [*standard_cases(), *own]
            known = {GRAPHS, DEVICE, *(each.operator for each in listed), *(each.operator for each in families())}
            if unknown := (wanted or set()) - known:
                name = min(unknown)
                raise InvalidArgument(f"There are no cases for the operator {name!r}.{suggestion(name, known)}")
            jobs += deal(self._case, (c for c in listed if chosen(c.operator) and c.operator != GRAPHS))
            for job in jobs:
                job.result()

            # The single nodes have shown which operators and types the provider takes, if any were asked for.
            tried_nodes = wanted is None or bool(wanted - {GRAPHS, DEVICE})
            claimed = set(self._compiled) if tried_nodes else None
            jobs = []
            if chosen(GRAPHS):
                jobs += deal(partial(self._graph, claimed), [c for c in standard_cases() if c.operator == GRAPHS])
                jobs += deal(
                    self._case, [c for c in (*pattern_cases(), *quantised_cases(), *own) if c.operator == GRAPHS]
                )
                jobs += deal(partial(self._random_graph, claimed), range(RANDOM_GRAPHS))
            if chosen(DEVICE):
                jobs += deal(self._device, list(self._types.values()))
            for job in jobs:
                job.result()
        finally:
            self._stopped = True
            pool.shutdown(wait=False, cancel_futures=True)
        self.report.failures.sort(key=lambda failure: (failure.operator, failure.case))
        if not self._compiled and not self.report.failures:
            detail = "it declined every case. For an operator of your own, add cases with --cases."
            self.record(PROVIDER, "all cases", Verdict("nothing claimed", detail))

    def _family(self, family: Family) -> None:
        declined, claimed = 0, False
        for case in family.cases():
            if not claimed and family.gives_up(declined):
                break
            kind = self._case(case)
            if kind == DECLINED:
                declined += 1
            else:
                claimed = True
            if kind == PASSED:
                with self._lock:
                    row = self.report._rows[family.operator]
                    row.types[family.dtype.name] = None
                    row.opsets.add(family.opset)
                    self._types[family.type] = family.dtype

    def _graph(self, claimed: set[str] | None, case: Case) -> None:
        used = {node.op_type for node in onnx.ModelProto.FromString(case.model).graph.node} - {"Constant"}
        if claimed is not None and len(used - claimed) > MAX_UNCLAIMED:
            self.record(GRAPHS, case.name, Verdict(DECLINED))
        else:
            self._case(case)

    def _random_graph(self, operators: set[str] | None, seed: int) -> None:
        graph = RandomGraph(seed, 3 + seed % 6, operators)
        if len(graph.lines) > 1:
            feeds = [graph.feeds, {name: -0.5 * x for name, x in graph.feeds.items()}]
            self._case(Case(f"random graph {seed}", GRAPHS, graph.model, feeds, threads=seed % 4 == 0))

    def _device(self, dtype: np.dtype[Any]) -> None:
        d = Draw(dtype, 0, 0)
        odd: Sequence[float] = [1]
        if d.is_float:
            odd = [np.nan, np.inf, -np.inf, 1 / 3]
        elif d.is_integer:
            odd = d.limits
        arrays = {"0-d": d(), "empty": d(2, 0), "large ragged": d(67, 1031), "special values": d.holding(odd, 3, 67)}
        for label, array in arrays.items():
            self._ask(DEVICE, f"round trip of {dtype.name}, {label}", try_device, array)

    def _case(self, case: Case) -> str:
        return self._ask(case.operator, case.name, try_case, case)

    def _ask(self, operator: str, name: str, check: Any, item: Any) -> str:
        if self._stopped or self._deaths[operator] >= MAX_DEATHS_PER_OPERATOR or self._deaths.total() >= MAX_DEATHS:
            verdict = Verdict("skipped")
        else:
            worker = self._idle.get()
            try:
                verdict = worker.ask(check, item)
            finally:
                self._idle.put(worker)
        self.record(operator, name, verdict, item if isinstance(item, Case) else None)
        return verdict.kind

    def record(self, operator: str, name: str, verdict: Verdict, case: Case | None = None) -> None:
        with self._lock:
            failed = verdict.kind not in (PASSED, DECLINED, "skipped")
            self.report._rows[operator].counts["failed" if failed else verdict.kind] += 1
            self._compiled |= verdict.operators
            if verdict.kind in ("crash", "hang"):
                self._deaths[operator] += 1
            if not failed:
                return
            folder = None
            if case and self._folder:
                folder = Path(self._folder) / re.sub(r"[^\w-]+", "_", name)
                if (folder / "model.onnx").exists():
                    shutil.rmtree(folder)
                save_case(case, verdict.expected or case.expected or (), folder)
            self.report.failures.append(
                Failure(operator, name, verdict.kind, verdict.detail, str(folder) if folder else None)
            )
