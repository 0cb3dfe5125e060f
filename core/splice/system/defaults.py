"""The few settings that hold for the whole process, as in onnxruntime."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral

from splice.errors import InvalidArgument


@dataclass
class _Defaults:
    severity: int = 2
    seed: int | None = None


defaults = _Defaults()


def set_default_logger_severity(severity: int) -> None:
    """Set the `log_severity_level` of options that are made from now on, from 0 (debug) to 4 (fatal)."""
    if severity not in range(5):
        raise InvalidArgument(f"The severity must be from 0 (debug) to 4 (fatal), but got {severity!r}.")
    defaults.severity = int(severity)


def set_seed(seed: int) -> None:
    """Seed the random operators that have no seed of their own, in sessions that are made from now on."""
    if not isinstance(seed, Integral):
        raise InvalidArgument(f"The seed must be a whole number, but got {seed!r}.")
    defaults.seed = int(seed)
