"""Whether a result is right for a provider that has declared a lower precision.

How far a result may be off depends on the case: a difference of close numbers, or a comparison, makes much of a small
error in its inputs. So the reference is run on inputs that are disturbed as that precision would, and the provider may
be off by some times as much as those runs are, and by the precision's share of the largest value.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from numpy.typing import NDArray

from splice.errors import SpliceError
from splice.testing.case import GRAPHS, Case
from splice.testing.judge import Difference, Tolerance, difference
from splice.testing.reference import reference

SHARE = {"float16": 3e-3, "bfloat16": 2e-2, "int8": 2e-2}
"""The error that is always allowed, as a share of a result's largest value. A graph gets twice that."""
_TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
_HALF_STEP = {"float16": 2.0**-11, "bfloat16": 2.0**-8}
_INT8_STEPS = 127
_DISTURBED_RUNS = 4
_MARGIN = 2

Array = NDArray[Any]


class Lowered:
    """Judges the results of one case."""

    def __init__(self, case: Case, precision: str) -> None:
        self._case, self._precision = case, precision
        self._share = SHARE[precision] * (2 if case.operator == GRAPHS else 1)
        self._samples: dict[int, list[Sequence[Any]]] = {}

    def difference(self, results: Sequence[Any], expected: Sequence[Any], which: int) -> Difference | None:
        """As `judge.difference`, for the feeds of that number. Types and shapes have been found right."""
        if self._precision == "int8" and not all(map(_is_finite, self._case.feeds[which].values())):
            return None  # No scale fits NaN or infinity.
        if which not in self._samples:
            self._samples[which] = list(self._sampled(self._case.feeds[which]))
        for i, (got, want) in enumerate(zip(results, expected, strict=True)):
            if found := self._compared(got, want, [sample[i] for sample in self._samples[which]]):
                return Difference(found.kind, f"[{i}] {found.detail}") if len(expected) > 1 else found
        return None

    def _compared(self, got: Any, want: Any, samples: Sequence[Any]) -> Difference | None:
        if isinstance(want, list):
            alike = [each for each in samples if isinstance(each, list) and len(each) == len(want)]
            items = (self._compared(got[i], want[i], [each[i] for each in alike]) for i in range(len(want)))
            return next(filter(None, items), None)
        found = difference(got, want, self._case.tolerance)
        if not found or not isinstance(want, np.ndarray | np.generic) or want.dtype.kind in "OSUTc":
            return found
        arrays = [each for each in samples if np.shape(each) == want.shape]
        with np.errstate(all="ignore"):
            excused = self._excused(np.asarray(got), np.asarray(want), arrays)
        return difference(np.where(excused, want, got), want, Tolerance(slack=0))

    def _excused(self, got: Array, want: Array, samples: Sequence[Array]) -> NDArray[np.bool_]:
        actual, expected = got.astype(np.float64), want.astype(np.float64)
        others = np.array([expected, *(each.astype(np.float64) for each in samples)])
        spread = np.nan_to_num(np.abs(others - expected), posinf=0)
        is_same = np.array([got == each for each in (want, *samples)]).any(0)
        if not _is_float(want):  # Quantised numbers may be a step off. Indices and truths must be a sample's.
            is_quantised = want.dtype.kind != "b" and want.itemsize <= 2
            return np.asarray(is_same | (is_quantised & (np.abs(actual - expected) <= spread.max(initial=0))))
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0.1)
        allowed = self._share * largest + _MARGIN * spread.max(0)
        overflows = actual == _rounded(self._precision, expected)
        both_nan = np.isnan(actual) & np.isnan(others).any(0)
        return np.asarray(is_same | overflows | both_nan | (np.abs(actual - expected) <= allowed))

    def _sampled(self, feeds: Mapping[str, Any]) -> Iterator[Sequence[Any]]:
        rng = np.random.default_rng(0)
        changes = [partial(_rounded, self._precision), *[partial(self._disturbed, rng)] * _DISTURBED_RUNS]
        for change in changes:
            model = onnx.ModelProto.FromString(self._case.model)
            for tensor in model.graph.initializer:
                weight = _changed(onnx.numpy_helper.to_array(tensor), change)
                tensor.CopyFrom(onnx.numpy_helper.from_array(weight, tensor.name))
            with contextlib.suppress(SpliceError):  # A disturbed scale or count may not be valid.
                yield from reference(model.SerializeToString(), [{k: _changed(x, change) for k, x in feeds.items()}])

    def _disturbed(self, rng: np.random.Generator, x: Array) -> Array:
        signs = rng.choice([-1.0, 1.0], x.shape)
        if self._precision in _HALF_STEP:
            return x * (1 + signs * _HALF_STEP[self._precision])
        return x + signs * _int8_step(x) / 2


def survives(copy: Any, array: Array, precision: str) -> bool:
    """Whether a copy that has been on a device of that precision is as good as it can be."""
    if not _is_float(array) or difference(copy, array, Tolerance(values=False)):
        return False
    if precision == "int8" and not _is_finite(array):
        return True
    step = _int8_step(array.astype(np.float64)) if precision == "int8" else 1e-7  # float16's smallest.
    return not difference(copy, array, Tolerance(fixed=(2 * _HALF_STEP.get(precision, 0), step)))


def _rounded(precision: str, x: Array) -> Array:
    if precision in _TYPES:
        return x.astype(_TYPES[precision]).astype(np.float64)
    return np.round(x / step) * step if (step := _int8_step(x)) else x


def _changed(value: Any, change: Callable[[Array], Array]) -> Any:
    if isinstance(value, list):
        return [_changed(each, change) for each in value]
    if not _is_float(value):
        return value
    with np.errstate(all="ignore"):
        return np.asarray(change(value.astype(np.float64))).astype(value.dtype)


def _int8_step(x: Array) -> float:
    return float(np.abs(x[np.isfinite(x)]).max(initial=0)) / _INT8_STEPS


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and "float" in value.dtype.name


def _is_finite(value: Any) -> bool:
    return not _is_float(value) or bool(np.isfinite(value.astype(np.float64)).all())
