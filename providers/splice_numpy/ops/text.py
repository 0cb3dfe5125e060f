"""Operators on strings."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from splice_numpy.table import Array, op, option_of


def _each(function: Callable[[Any], Any], x: Array, dtype: Any = object) -> Array:
    return np.fromiter(map(function, x.flat), dtype, x.size).reshape(x.shape)


@op("StringConcat")
def string_concat(x: Array, y: Array) -> Array:
    return np.asarray(x + y, object)


@op("RegexFullMatch", factory=True)
def regex_full_match(*, pattern: str = "") -> Callable[[Array], Array]:
    """Match by Python's engine. It shares most of the standard's syntax, RE2's, where classes like \\w are ASCII."""
    if re.search(r"\\[pPQC]|\[:\^?\w+:\]", pattern.replace("\\\\", "")):
        raise ValueError(
            f"the pattern {pattern!r} uses Unicode or POSIX classes, or quoting, which are not implemented"
        )
    try:
        compiled = re.compile(pattern, re.ASCII)
    except re.error as error:
        raise ValueError(f"the pattern {pattern!r} is invalid: {error}") from None
    return lambda x: _each(lambda text: compiled.fullmatch(text) is not None, x, bool)


@op("StringSplit")
def string_split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    parts = _each(lambda text: text.split(delimiter or None, maxsplit), x)
    counts = _each(len, parts, np.int64)
    y = np.full((*x.shape, counts.max(initial=0)), "", object)
    y[np.arange(y.shape[-1]) < counts[..., None]] = [word for words in parts.flat for word in words]
    return y, counts


@op("StringNormalizer")
def string_normalizer(
    x: Array, *, case_change_action: str, is_case_sensitive: int, stopwords: Sequence[str] = (), locale: str = ""
) -> Array:
    fold: Callable[[str], str] = str if is_case_sensitive else str.lower
    changes: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
    change, dropped = option_of(changes, case_change_action, "case_change_action"), set(map(fold, stopwords))
    words = [change(word) for word in x.flat if fold(word) not in dropped]
    return np.array(words or [""], object).reshape(*x.shape[:-1], -1)


@op("TfIdfVectorizer", factory=True)
def tf_idf_vectorizer(
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Callable[[Array], Array]:
    pool = pool_strings or pool_int64s
    spans = enumerate(zip(ngram_counts, [*ngram_counts[1:], len(pool)], strict=True), 1)
    grams = [tuple(pool[i : i + n]) for n, (start, end) in spans for i in range(start, end, n)]
    columns = dict(zip(grams, ngram_indexes, strict=True))
    factors = np.ones(max(ngram_indexes) + 1, np.float32)
    weighted = option_of({"TF": False, "IDF": True, "TFIDF": True}, mode, "mode")
    if weights and weighted:
        factors[ngram_indexes] = weights
    lengths = range(max(min_gram_length, 1), min(max_gram_length, len(ngram_counts)) + 1)  # The pool has no others.

    def run(x: Array) -> Array:
        if x.ndim not in (1, 2):
            raise ValueError("it takes one row of tokens, or a batch of rows")
        steps = range(1, 2 + min(max_skip_count, x.shape[-1]))
        shapes = [(n, step) for n in lengths for step in (steps if n > 1 else [1])]  # A unigram skips nothing.
        y = np.zeros((*x.shape[:-1], len(factors)), np.float32)
        for result, row in zip(np.atleast_2d(y), np.atleast_2d(x).tolist(), strict=True):
            found = (gram for n, step in shapes for gram in zip(*(row[i * step :] for i in range(n)), strict=False))
            counts = Counter(columns[gram] for gram in found if gram in columns)
            result[list(counts)] = list(counts.values())
        return (np.minimum(y, 1) if mode == "IDF" else y) * factors

    return run
