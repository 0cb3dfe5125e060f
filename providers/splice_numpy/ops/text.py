"""Operators on strings."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any

import numpy as np

from splice import reserve
from splice_numpy.imports import importing
from splice_numpy.table import MICROSOFT, Array, op, option_of

# Patterns that mean the same to Python's `re`, which is ten times as quick to call, and that it matches in linear time.
_CLASS = r"(\\[wd]|\[\^?(\\[wd]|\w-\w|[\w .,:;!?'#@$%*+/=<>()])+\])"
_FIXED = rf"(({_CLASS}|[\w @,:;/=-]|\\[.+*?()])(\{{[1-9]\}})?)*"
_RUN_OF_A_CLASS = re.compile(rf"{_CLASS}(\+|\{{[1-9],\}})", re.ASCII)
_ONE_RUN = re.compile(rf"{_FIXED}({_CLASS}[+*]{_FIXED})?", re.ASCII)
_MAX_SCREENED = 64  # Characters of a pattern.


@op("StringConcat")
def string_concat(x: Array, y: Array) -> Array:
    return np.asarray(x + y, object)


def _compiled(pattern: str, longest: bool = False) -> Any:
    """The pattern, whose syntax is RE2's. With `longest`, the longest of the leftmost matches wins."""
    with importing:
        import re2  # Few models need it.

    options = re2.Options()
    options.longest_match, options.log_errors = longest, False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise ValueError(f"the pattern {pattern!r} is invalid: {error.args[0].decode()}") from None


def _is_like(form: re.Pattern[str], pattern: str) -> bool:
    return len(pattern) <= _MAX_SCREENED and form.fullmatch(pattern) is not None


@op("RegexFullMatch", factory=True)
def regex_full_match(*, pattern: str = "") -> Callable[[Array], Array]:
    compiled = _compiled(pattern)
    if _is_like(_ONE_RUN, pattern):
        compiled = re.compile(pattern, re.ASCII)
    return lambda x: np.fromiter(map(bool, map(compiled.fullmatch, x.ravel().tolist())), bool).reshape(x.shape)


def _matches(pattern: Any, text: str, min_length: int) -> list[str]:
    """The matches that are long enough. After one that is not, the search goes on from its second character."""
    if min_length == 1:  # Each `search` would encode the text anew.
        return [found[0] for found in pattern.finditer(text) if found[0]]
    tokens, at = [], 0
    while at <= len(text) and (found := pattern.search(text, at)):
        if len(found[0]) >= min_length:
            tokens.append(found[0])
            at = found.end()
        else:
            at = found.start() + 1
    return tokens


def _matcher(pattern: str, min_length: int) -> Callable[[str], list[str]]:
    compiled = _compiled(pattern, longest=True)
    if not _is_like(_RUN_OF_A_CLASS, pattern):
        return partial(_matches, compiled, min_length=min_length)
    runs = re.compile(pattern, re.ASCII).findall
    return runs if min_length <= 1 else lambda text: [run for run in runs(text) if len(run) >= min_length]


def _splitter(separators: Sequence[str], min_length: int) -> Callable[[str], list[str]]:
    if min_length < 1 or not all(len(each) == 1 and each not in r"\.^$*+?{}[]|()" for each in separators):
        return partial(_separated, [_compiled(each, longest=True) for each in separators], min_length=min_length)
    pieces = re.compile(f"[^{re.escape(''.join(separators))}]+").findall
    return lambda text: [piece for piece in pieces(text) if len(piece) >= min_length]


def _separated(separators: Sequence[Any], text: str, min_length: int) -> list[str]:
    """What is left, and long enough, once each separator in turn has cut the pieces."""
    pieces = [text]
    for separator in separators:
        cut = []
        for piece in pieces:
            at = 0
            while at <= len(piece) and (found := separator.search(piece, at)):
                cut.append(piece[at : found.start()])
                at = max(found.end(), found.start() + 1)
            cut.append(piece[at:])
        pieces = [piece for piece in cut if len(piece) >= min_length]
    return pieces


@op("Tokenizer", domain=MICROSOFT, factory=True)
def tokenizer(
    *, mark: int, mincharnum: int, pad_value: str, separators: Sequence[str] = (), tokenexp: str = ""
) -> Callable[[Array], Array]:
    split: Callable[[str], list[str]]
    if not separators and not tokenexp:
        raise ValueError("it needs separators or a tokenexp")
    if list(separators) == [""] or (not separators and tokenexp == "."):
        split = list
    elif separators:
        split = _splitter(separators, mincharnum)
    else:
        split = _matcher(tokenexp, mincharnum)

    def run(x: Array) -> Array:
        if x.ndim not in (1, 2):
            raise ValueError("it takes one row of strings, or a batch of rows")
        rows = list(map(split, x.flat))
        if mark and any(rows):
            rows = [["\x02", *tokens, "\x03"] for tokens in rows]
        width = max([0, *map(len, rows)])
        reserve(8 * len(rows) * width)
        padded: list[str] = []
        for tokens in rows:
            padded += tokens
            padded += [pad_value] * (width - len(tokens))
        return np.fromiter(padded, object, len(padded)).reshape(*x.shape, width)

    return run


@op("StringSplit")
def string_split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    parts = [text.split(delimiter or None, maxsplit) for text in x.flat]
    counts = np.fromiter(map(len, parts), np.int64, x.size).reshape(x.shape)
    y = np.full((*x.shape, counts.max(initial=0)), "", object)
    y[np.arange(y.shape[-1]) < counts[..., None]] = np.fromiter(chain.from_iterable(parts), object, counts.sum())
    return y, counts


@op("StringNormalizer", factory=True)
def string_normalizer(
    *, case_change_action: str, is_case_sensitive: int, stopwords: Sequence[str] = (), locale: str = ""
) -> Callable[[Array], Array]:
    fold: Callable[[str], str] = str if is_case_sensitive else str.lower
    changes: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
    change, dropped = option_of(changes, case_change_action, "case_change_action"), set(map(fold, stopwords))

    def run(x: Array) -> Array:
        kept = [word for word in x.flat if fold(word) not in dropped] if dropped else x.flat
        y = np.array(list(map(change, kept)) or [""], object)
        return y if x.ndim == 1 else y.reshape(*x.shape[:-1], -1)

    return run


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
            grams = chain.from_iterable(zip(*(row[i * step :] for i in range(n)), strict=False) for n, step in shapes)
            found = np.fromiter(map(columns.get, grams, repeat(-1)), np.intp)
            np.add.at(result, found[found >= 0], np.float32(1))
        return (np.minimum(y, 1) if mode == "IDF" else y) * factors

    return run
