"""Generated graphs at precision="bfloat16", which must stay about as close to the reference as that type allows."""

import re

import numpy as np

from fuzz.graphs import Level, Subject, answers, generate
from splice.testing.reference import reference_session
from support.rounding import WAYS, forced

# After these a small error becomes a large one.
ABRUPT = rb"Arg|Cast|Ceil|Floor|Round|Sign|TopK|Greater|Less|Equal|Hardmax|Quantize|Mod|Tan|Reciprocal|Log|Pow|Div|Sqrt"


def findings(seed, _):
    case = generate(seed)
    if not re.search(b"MatMul|Gemm|Conv|Attention|Einsum|LSTM|GRU|RNN", case.model):
        return
    expected = answers(reference_session(case.model), case.feeds)
    with forced(way := WAYS[seed % 3]) as options:
        level = Level.ORT_DISABLE_ALL if seed % 5 == 0 else Level.ORT_ENABLE_ALL
        options["guard_pages"] = seed % 4 > 0  # Only the real arena shows a buffer that is reused too early.
        results = answers(Subject("fused", level, tuple(options.items()), 1 + seed % 2).open(case.model), case.feeds)
    for which, (got, want) in enumerate(zip(results, expected, strict=True)):
        if want is None:
            continue
        if got is None or [(y.shape, y.dtype) for y in got] != [(y.shape, y.dtype) for y in want]:
            if got is None or not re.search(ABRUPT + b"|NonZero|NonMax", case.model):
                yield f"{way}, feeds {which}: refused, or of another shape or type"
        elif not re.search(ABRUPT, case.model) and (error := max(map(_error, got, want))) > 0.1:
            yield f"{way}, feeds {which}: off by {error:.2g}"


def _error(got, want):
    """The root of the mean square error, as a share of the values' or of 1. Infinite if another value is not finite."""
    if want.dtype.kind != "f" or not want.size:
        return 0
    finite = np.isfinite(want)
    if not np.array_equal(finite, np.isfinite(got)):
        return np.inf
    got, want = got[finite].astype(np.float64), want[finite].astype(np.float64)
    return np.linalg.norm(got - want) / max(np.linalg.norm(want), want.size**0.5, 1)
