"""Put one case to a provider."""

from __future__ import annotations

import copy
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from splice.contract import HOST, ProviderSpec
from splice.errors import SpliceError, UnsupportedOperator
from splice.options import SessionOptions
from splice.plugins.config import built_in
from splice.plugins.start import start
from splice.runtime.result_checks import WrongResultShape, WrongResultType
from splice.session import InferenceSession
from splice.testing.case import Case
from splice.testing.judge import Difference, Tolerance, difference
from splice.testing.lowered import Lowered, survives
from splice.testing.reference import reference
from splice.testing.watch import Breach, Declined, Watch, strided

PASSED, DECLINED = "passed", "declined"
_KINDS: dict[type, str] = {WrongResultType: "wrong type", WrongResultShape: "wrong shape"}
THREADS, RUNS_PER_THREAD = 4, 6


@dataclass(frozen=True)
class Verdict:
    """What came of one case."""

    kind: str
    """PASSED, DECLINED, or the kind of fault."""
    detail: str = ""
    operators: frozenset[str] = frozenset()
    """The operators that the provider was given to compile."""
    expected: Sequence[Sequence[Any]] = ()
    """The right outputs for each set of feeds. They are given only after a fault."""


class Subject(NamedTuple):
    """The provider that is tested."""

    spec: ProviderSpec
    options: dict[str, Any]
    rewriters: Sequence[object] = ()
    """Its plugin, if that has `splice_rewrite`."""


class _Trial:
    def __init__(self, case: Case, subject: Subject) -> None:
        self.case, (self.spec, self.options, self.rewriters) = case, subject
        self.lowered: Lowered | None = None
        self.expected: Sequence[Sequence[Any]] = case.expected or ()

    def open(self) -> tuple[InferenceSession, Watch]:
        watch = Watch(self.spec, self.options, self.case.operator)
        settings = SessionOptions(allow_fallback=False, log_severity_level=4, plugins_file=built_in().path)
        settings.rewriters = self.rewriters
        spec = watch.spec()
        if spec.precision and not self.lowered:
            self.lowered = Lowered(self.case, spec.precision)
        return InferenceSession(self.case.model, settings, [spec]), watch

    def wrong(self, results: Sequence[Any], which: int) -> Difference | None:
        found = difference(results, self.expected[which], self.case.tolerance)
        if found and self.lowered:
            formal = difference(results, self.expected[which], Tolerance(values=False))
            return formal or self.lowered.difference(results, self.expected[which], which)
        if found and self.case.disputed:
            return difference(results, reference(self.case.model, self.case.feeds)[which], Tolerance())
        return found

    def run(self, session: InferenceSession, which: int) -> list[Any]:
        feeds = copy.deepcopy(self.case.feeds[which])
        results = session.run(None, feeds)
        if difference(list(feeds.values()), list(self.case.feeds[which].values()), Tolerance(slack=0)):
            raise Breach("changed input", "a feed was changed")
        return results

    def hold(self, session: InferenceSession, watch: Watch) -> None:
        """Hold the provider to the contract, and raise at the first fault.

        Each check presumes those before it, so that the reason given is the real one.
        """
        self.expected = self.expected or reference(self.case.model, self.case.feeds)
        for which in range(len(self.case.feeds)):
            if found := self.wrong(self.run(session, which), which):
                if which > 0 and not self.wrong(self.run(self.open()[0], which), which):
                    raise Breach("kept state", f"a second run is wrong, where a new session is right: {found.detail}")
                raise Breach(found.kind, found.detail)
        results = self.run(session, 0)
        if found := self.wrong(results, 0):
            raise Breach("kept state", f"the same feeds gave another result the second time: {found.detail}")
        watch.forget_results()
        _scribble(results)
        if self.wrong(self.run(session, 0), 0):
            raise Breach("reused output", "changing a result changed that of the next run")
        watch.strided = True
        try:
            found = self.wrong(self.run(session, 0), 0)
        except (Breach, Declined, UnsupportedOperator):
            raise
        except SpliceError as error:
            found = Difference("", str(error))
        if found:
            raise Breach("strided input", f"it is right only for contiguous arrays: {found.detail}")
        watch.strided = watch.checking = False
        if self.case.threads and self.spec.reentrant:
            self.race(session)

    def race(self, session: InferenceSession) -> None:
        def work(thread: int) -> list[tuple[int, list[Any]]]:
            turns = [(thread + i) % len(self.case.feeds) for i in range(RUNS_PER_THREAD)]
            return [(which, session.run(None, self.case.feeds[which])) for which in turns]

        interval = sys.getswitchinterval()
        sys.setswitchinterval(1e-6)
        try:
            with ThreadPoolExecutor(THREADS) as pool:
                faults = [self.wrong(got, which) for runs in pool.map(work, range(THREADS)) for which, got in runs]
        except SpliceError as error:
            faults = [Difference("", str(error))]
        finally:
            sys.setswitchinterval(interval)
        if found := next(filter(None, faults), None):
            raise Breach("unsafe in threads", f"its spec says reentrant, but: {found.detail}")


def _scribble(value: Any) -> None:
    """Change every element in place."""
    if isinstance(value, list):
        for item in value:
            _scribble(item)
    elif isinstance(value, np.ndarray) and value.dtype.kind not in "OUT":
        value.reshape(-1).view(np.uint8)[...] ^= 1 if value.dtype == bool else 0x55


def try_case(case: Case, subject: Subject) -> Verdict:
    trial = _Trial(case, subject)
    try:
        session, watch = trial.open()
        session._open().engine.for_feeds(case.feeds[0])  # With fixed shapes, nothing is compiled before.
        if not watch.operators:  # All was folded.
            return Verdict(DECLINED)
        trial.hold(session, watch)
    except (Declined, UnsupportedOperator):
        return Verdict(DECLINED)
    except SpliceError as error:
        kind = _KINDS.get(type(error), "error")
        verdict = Verdict(error.kind if isinstance(error, Breach) else kind, str(error))
        try:
            return replace(verdict, expected=trial.expected or reference(case.model, case.feeds))
        except SpliceError as refusal:
            return Verdict("bad case", f"the reference cannot run it: {refusal}")
    return Verdict(PASSED, operators=frozenset(watch.operators))


def try_device(array: Any, subject: Subject) -> Verdict:
    member = start(subject.spec, subject.options)
    try:
        device = member.device
        if device == HOST:
            return Verdict(DECLINED)
        for source in (array.copy(), strided(array)):
            source.flags.writeable = False
            tensor = device.upload(source)
            for _ in range(2):
                copied = device.download(tensor)
                found = difference(copied, array, Tolerance(slack=0))
                if found and not (member.precision and survives(copied, array, member.precision)):
                    return Verdict(
                        "device", f"a round trip changed the tensor, or a download shares it: {found.detail}"
                    )
                goes_to_caller = copied.flags.owndata and copied.flags.writeable  # The core does not copy it.
                if goes_to_caller and copied.flags.c_contiguous:
                    _scribble(copied)
        return Verdict(PASSED)
    except Exception as error:
        return Verdict("device", f"{type(error).__name__}: {error}")
    finally:
        member.close()
