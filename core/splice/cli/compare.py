"""`splice compare`: run a model on a provider and on the reference, and find the first node that goes wrong."""

from __future__ import annotations

import contextlib
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from splice.errors import InvalidArgument, SpliceError
from splice.session import InferenceSession
from splice.testing.judge import PRECISION, Tolerance, difference

MAX_BYTES = 1 << 30  # Of inner tensors fetched in one run.
_TOLERANCES: dict[str | None, float] = {"float16": 0.012, "bfloat16": 0.09, "int8": 0.09}
_QUANTISED = (np.dtype(np.int8), np.dtype(np.uint8))  # A rounding error before them can change these too.


class Fault(NamedTuple):
    """A wrong tensor, and what is wrong with it. The name is empty if the run raised an error."""

    tensor: str
    problem: str


@dataclass(frozen=True)
class Comparison:
    """One model in two sessions, and the feeds to compare them on."""

    subject: InferenceSession
    reference: InferenceSession
    feeds: Mapping[str, Any]
    tolerance: float | None
    lowered: str | None
    """The lowest precision that the model or one of the providers has declared, if any. In a quantised model, int8."""

    def first_fault(self) -> Fault | None:
        """The fault in the earliest tensor that is wrong, or None if all agree."""
        tensors = list(self.subject._open().inner_tensors())
        outputs = [output.name for output in self.subject.get_outputs()]
        whole = self._fault(outputs)
        for batch in self._batches(tensors):
            if found := self._fault(batch):
                if found.tensor:
                    return found
                break
        if whole is None:
            return None
        # It raises, or is wrong only while fused: fetching inner tensors undoes a fusion. So fetch one at a time.
        suspects = self.subject._open().inner_tensors([whole.tensor] if whole.tensor else outputs)
        names = list(suspects)
        at = bisect_left(names, True, key=lambda name: bool(self._fault([name])))
        name = names[min(at, len(names) - 1)]
        while earlier := next(
            (each for each in suspects[name].reads if each in suspects and self._fault([each])), None
        ):
            name = earlier
        alone = self._fault([name])
        return Fault(name, alone.problem) if alone else Fault(whole.tensor or name, whole.problem)

    def costs(self) -> Iterator[str]:
        """How far each output of floats is from the reference's."""
        names = [output.name for output in self.subject.get_outputs()]
        pairs = zip(self.subject.run(names, self.feeds), self.reference.run(names, self.feeds), strict=True)
        for name, (got, want) in zip(names, pairs, strict=True):
            if (
                isinstance(want, np.ndarray)
                and "float" in want.dtype.name
                and np.shape(got) == want.shape
                and want.size
            ):
                yield f"Output {name!r} {_cost(got.astype(np.float64), want.astype(np.float64))}."

    def _batches(self, tensors: Sequence[str]) -> list[Sequence[str]]:
        """The tensors in groups that are small enough to fetch in one run."""
        count = max(MAX_BYTES // max(self._largest(), 1), 16)
        return [tensors[start : start + count] for start in range(0, len(tensors), count)]

    def _largest(self) -> int:
        """A guess at the bytes of the largest inner tensor. Few are over some dozen times the size of the feeds."""
        return 32 * max(
            (np.asarray(feed).nbytes for feed in self.feeds.values() if isinstance(feed, np.ndarray)), default=0
        )

    def _fault(self, names: Sequence[str]) -> Fault | None:
        """Fetch these tensors from both sessions, and return the first that differs, if any does."""
        try:
            wanted = self.reference.run(names, self.feeds)
        except SpliceError as error:
            raise InvalidArgument(
                f"The reference cannot run these feeds. Set them with --input or --dim. {error}"
            ) from None
        try:
            results = self.subject.run(names, self.feeds)
        except SpliceError as error:
            return Fault("", f"error: {error}")
        for name, got, want in zip(names, results, wanted, strict=True):
            precision = PRECISION.get(getattr(want, "dtype", np.dtype(np.float32)).name, 1)
            allowed = self.tolerance or max(1e-3, 10 * precision, _TOLERANCES.get(self.lowered, 0))
            if self.lowered and getattr(want, "dtype", None) in _QUANTISED and getattr(got, "dtype", 0) == want.dtype:
                got, want, precision = got.astype(np.float32), want.astype(np.float32), PRECISION["float32"]
                allowed = self.tolerance or _TOLERANCES[self.lowered]
            if found := difference(got, want, Tolerance(allowed / precision)):
                return Fault(name, f"{found.kind}: {found.detail}{_largest_error(got, want, found.kind)}")
        return None


def _largest_error(got: Any, want: Any, kind: str) -> str:
    if kind != "wrong value" or not isinstance(want, np.ndarray) or "float" not in want.dtype.name:
        return ""
    with np.errstate(all="ignore"):
        expected = want.astype(np.float64)
        finite = np.isfinite(expected)
        error = np.abs(got.astype(np.float64) - expected)[finite].max(initial=0)
    return f". The largest error is {error:.3g}, among values of up to {np.abs(expected[finite]).max(initial=0):.3g}"


def _cost(got: NDArray[np.float64], want: NDArray[np.float64]) -> str:
    finite = np.isfinite(want)
    with np.errstate(all="ignore"):
        errors = np.abs(got - want)[finite]
        share = np.linalg.norm(errors) / np.linalg.norm(want[finite]) if errors.any() else 0
    said = f"is off by {float(f'{100 * share:.2g}'):g}% (root mean square), and by {errors.max(initial=0):.3g} at most"
    got, want = got.squeeze(), want.squeeze()
    if want.ndim == 0:
        return said
    same = got.argmax(-1) == want.argmax(-1)
    return f"{said}. Its highest value stays in place in {same.sum()} of {same.size} rows"


def report(comparison: Comparison, provider: str) -> bool:
    """Print where the provider first goes wrong, and return whether it agrees with the reference."""
    comparison.subject._open().engine.for_feeds(comparison.feeds)  # With fixed shapes, nothing is placed before.
    partitions = comparison.subject.explain().to_dict()["partitions"]
    homes = {node["name"]: each["provider"] for each in partitions for node in each["nodes"]}
    share = sum(home == provider or home.startswith(f"{provider}@") for home in homes.values())
    print(f"{provider} runs {share} of {len(homes)} nodes.")
    if not share and "bodies" not in str(partitions):
        print("There is nothing to compare. `splice explain` gives its reasons.")
        return False
    fault = comparison.first_fault()
    if comparison.lowered:
        with contextlib.suppress(SpliceError):  # That is the fault.
            for line in comparison.costs():
                print(line)
    if fault is None:
        print("Every output and inner tensor agrees with the reference.")
        return True
    producer = comparison.subject._open().inner_tensors()[fault.tensor]
    place = f", on {homes[producer.node]}" if producer.node in homes else ""
    print(f"The first node that goes wrong is {producer.node!r} ({producer.op_type}{place}), in {fault.tensor!r}:")
    print(f"  {fault.problem}.")
    if producer.op_type.startswith(("Random", "Bernoulli", "Multinomial", "Dropout")):
        print("  It draws random numbers, so it need not agree.")
    return False
