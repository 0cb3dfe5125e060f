"""The job that runs a sample of the conformance kit under several options."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any

import torch  # noqa: F401  The kit forks its workers, so they need not import it. Nothing here may start CUDA.

import splice
import splice.testing
import splice_torch
from benchmarks.gpu.channel import MAX_COLUMNS, Channel

CASE_SECONDS, COMPILED_CASE_SECONDS = 60, 180  # The kit's clock goes on while the job is paused.
MAX_SHOWN_PER_OPERATOR = 4


def conform(channel: Channel, device: str, operators: Sequence[str], runs: Mapping[str, Mapping[str, Any]]) -> None:
    for name, options in runs.items():
        with channel.step(name) as result:
            report = splice.testing.conform(
                _strict_provider(),
                options={"device": device, **options},
                operators=operators,
                timeout=COMPILED_CASE_SECONDS if options.get("compile") else CASE_SECONDS,
            )
            passed = sum(row["passed"] for row in report.to_dict()["operators"].values())
            result.summary = f"{passed} cases passed"
            counts, shown = Counter[str](), []
            for failure in report.failures:
                counts[failure.operator] += 1
                if counts[failure.operator] <= MAX_SHOWN_PER_OPERATOR:
                    shown.append(str(failure)[:MAX_COLUMNS])
            if counts:
                failed = ", ".join(f"{count} of {operator}" for operator, count in counts.items())
                result.fail(f"{result.summary}, and these failed: {failed}", "\n".join(shown))


def _strict_provider() -> splice.ProviderSpec:
    """The torch provider, for which a failure to compile is an error. The kit would ignore the warning."""
    (spec,) = splice_torch.splice_providers()

    @wraps(spec.create)
    def create(**options: Any) -> splice.Provider:
        warnings.filterwarnings("error", ".*compile", RuntimeWarning)
        return spec.create(**options)

    return replace(spec, create=create)
