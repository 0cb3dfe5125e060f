"""What Python does around native calls: it numbers strings, finishes results, and chains stages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from splice import Timing
from splice_fused.run.kernel import FusedKernel

Run = Callable[[Sequence[Any]], Sequence[Any]]


class Border(NamedTuple):
    """The conversions around a kernel."""

    entering: Sequence[int]
    """The inputs that are strings."""
    texts: Sequence[int]
    """The outputs that are strings."""
    leaving: Sequence[tuple[int, Callable[[NDArray[Any]], Any]]]
    """The outputs that Python must finish."""
    words: Sequence[str]
    """The model's own strings, in the order of their numbers."""


def bordered(kernel: FusedKernel, border: Border) -> FusedKernel | Bordered:
    """The kernel for the partition's own types: itself, if native code has them all."""
    return Bordered(kernel, border) if border.entering or border.leaving or border.texts else kernel


class Bordered:
    """A kernel with conversions on both sides."""

    self_contained = True

    def __init__(self, kernel: FusedKernel, border: Border) -> None:
        self.kernel, self.border = kernel, border
        self.entering, self.texts, self.leaving, words = border
        self._codes, self._words = dict(zip(words, range(len(words)), strict=True)), np.array(words, object)

    def __call__(self, inputs: Sequence[Any], run: Run | None = None) -> Sequence[Any]:
        words = self._words
        if self.entering:
            inputs = list(inputs)
            for position in self.entering:
                inputs[position], words = self._numbered(np.asarray(inputs[position]), words)
        outputs: Any = (run or self.kernel)(inputs)
        for i in self.texts:
            outputs[i] = words.take(outputs[i], out=np.empty(outputs[i].shape, object))
        for i, finish in self.leaving:
            outputs[i] = finish(outputs[i])
        return outputs

    def profile(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], list[Timing]]:
        timings: list[Timing] = []
        return self(inputs, partial(_timed, self.kernel, timings)), timings

    def _numbered(self, strings: NDArray[Any], words: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[Any]]:
        """The strings as numbers, and `words` with those among them that may come out again."""
        codes = np.fromiter(map(self._codes.get, strings.ravel().tolist(), repeat(len(words))), np.int64, strings.size)
        if self.texts and len(unknown := np.flatnonzero(codes == len(words))):
            codes[unknown] += np.arange(len(unknown))
            words = np.concatenate([words, strings.flat[unknown]])
        return codes.reshape(strings.shape), words


class Staged:
    """A partition that takes several native calls, since a size within it depends on data."""

    def __init__(self, stages: Sequence[tuple[FusedKernel | Bordered, Sequence[int]]], outputs: Sequence[int]) -> None:
        """A value's slot is its place among the partition's inputs and then all the stages' outputs."""
        self.stages, self.outputs = stages, outputs

    def __call__(self, inputs: Sequence[Any], timings: list[Timing] | None = None) -> Sequence[Any]:
        slots = list(inputs)
        for kernel, reads in self.stages:
            given = [slots[slot] for slot in reads]
            slots += kernel(given) if timings is None else _timed(kernel, timings, given)
        return [slots[slot] for slot in self.outputs]

    def profile(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], list[Timing]]:
        timings: list[Timing] = []
        return self(inputs, timings), timings


def _timed(kernel: FusedKernel | Bordered, timings: list[Timing], inputs: Sequence[Any]) -> Sequence[Any]:
    outputs, own = kernel.profile(inputs)
    timings += own
    return outputs
