"""Whether a result is right. Integers must be exact, and each float type is held to its own precision."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Relative errors: a few roundings for the 16-bit types, and for the others what good approximations of functions give.
PRECISION = {"float64": 1e-11, "float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}


@dataclass(frozen=True)
class Tolerance:
    slack: float = 10
    """A value may be off by `slack` times its type's precision."""
    of_largest: bool = True
    """Whether errors are relative to the largest expected value, as suits sums, or else to the value itself or 1."""
    fixed: tuple[float, float] | None = None
    """A relative and an absolute error that hold in place of `slack` and `of_largest`."""
    values: bool = True
    """Whether values are compared. Of random results only the types and shapes are known."""


@dataclass(frozen=True)
class Difference:
    kind: str
    detail: str


def difference(got: Any, want: Any, tolerance: Tolerance) -> Difference | None:
    """The first way in which `got` differs from `want`, or None if they agree."""
    if isinstance(want, list | tuple):
        if not isinstance(got, list | tuple) or len(got) != len(want):
            return Difference("wrong type", f"a list of {len(want)} was expected")
        for i, (actual, expected) in enumerate(zip(got, want, strict=True)):
            if found := difference(actual, expected, tolerance):
                return Difference(found.kind, f"[{i}] {found.detail}") if len(want) > 1 else found
        return None
    if isinstance(want, dict):
        if not isinstance(got, dict) or got.keys() != want.keys():
            return Difference("wrong value", "the map has other keys")
        return difference(np.array([got[key] for key in want], "f4"), np.array([*want.values()], "f4"), tolerance)
    if want is None or not isinstance(got, np.ndarray | np.generic):
        return None if got is want else Difference("wrong type", f"it is a {type(got).__name__}")
    if got.dtype != want.dtype and not (got.dtype.kind in "OUT" and want.dtype.kind in "OUT"):
        return Difference("wrong type", f"it is {got.dtype}, and should be {want.dtype}")
    if got.shape != want.shape:
        return Difference("wrong shape", f"it is {list(got.shape)}, and should be {list(want.shape)}")
    if not tolerance.values:
        return None
    wrong = _wrong(np.asarray(got), want, tolerance)
    if not wrong.any():
        return None
    at = tuple(map(int, np.argwhere(wrong)[0]))
    detail = f"{wrong.sum()} of {wrong.size} values differ; at {list(at)} it is {got[at]!s}, and should be {want[at]!s}"  # type: ignore[index]
    return Difference("wrong value", detail)


def _wrong(got: NDArray[Any], want: NDArray[Any], tolerance: Tolerance) -> NDArray[np.bool_]:
    if "float" not in want.dtype.name and want.dtype.kind != "c":
        return np.asarray(got.astype(object) != want.astype(object) if want.dtype.kind in "OUT" else got != want)
    wide = np.complex128 if want.dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        actual, expected = got.astype(wide), want.astype(wide)
        if tolerance.fixed:
            rtol, atol = tolerance.fixed
            if want.dtype.name == "bfloat16":
                rtol = max(rtol, 2**-6)  # As in onnx's own runner.
        else:
            rtol = atol = PRECISION.get(want.dtype.name, 0) * tolerance.slack
            if tolerance.of_largest:
                atol *= np.abs(expected[np.isfinite(expected)]).max(initial=0.1)
        return ~np.asarray(np.isclose(actual, expected, rtol, atol, equal_nan=True))
