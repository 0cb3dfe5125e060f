"""The job that runs some of the repository's tests."""

import tempfile
from collections import Counter
from collections.abc import Sequence

import pytest

from benchmarks.gpu.channel import ALIVE, Channel, Result, tail


class _Recorder:
    """A pytest plugin that reports each failure at once, since a later test may crash or hang."""

    def __init__(self, channel: Channel, result: Result) -> None:
        self._channel, self._result = channel, result
        self.counts = Counter[str]()

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        self._channel.send(ALIVE)
        if report.when == "call" or not report.passed:
            self.counts[report.outcome] += 1
        if report.failed:
            test = report.nodeid.rpartition("::")[2]
            self._result.fail(f"{test} failed", f"{test}:\n{tail(report.longreprtext)}")
            self._channel.report(self._result)

    pytest_collectreport = pytest_runtest_logreport


def run_tests(channel: Channel, name: str, paths: Sequence[str], keywords: str) -> None:
    with channel.step(name) as result:
        recorder = _Recorder(channel, result)
        options = ["-v", "--tb=short", "-p", "no:cacheprovider", "-o", "addopts=--import-mode=importlib"]
        folder = tempfile.mkdtemp(dir=channel.folder)
        status = pytest.main([*paths, "-k", keywords, f"--basetemp={folder}", *options], plugins=[recorder])
        counts = ", ".join(f"{count} {outcome}" for outcome, count in sorted(recorder.counts.items()))
        if recorder.counts["failed"]:
            result.summary = f"{counts}: {result.summary}"
        elif status != pytest.ExitCode.OK or not recorder.counts["passed"]:
            result.fail(f"pytest ended with status {int(status)}: {counts or 'no test ran'}")
        else:
            result.summary = counts
