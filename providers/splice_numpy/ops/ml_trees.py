"""ai.onnx.ml: tree ensembles. All rows descend all trees together, one level at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from splice import Forest, read_forest
from splice_numpy.ops.ml_linear import TRANSFORMS, transformed
from splice_numpy.table import ML, Array, op

_TESTS = [np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal]
_MEMBER = len(_TESTS)
_PAIRS_AT_ONCE = 1 << 16  # Of a row and a tree. Bounds the working memory.


def _leaves(forest: Forest, x: Array) -> Array:
    rows, nodes = np.arange(len(x))[:, None], np.broadcast_to(forest.roots, (len(x), len(forest.roots)))
    kinds = [mode for mode in range(_MEMBER + 1) if (forest.modes == mode).any()]
    for _ in range(forest.depth):
        modes, values, splits = forest.modes[nodes], x[rows, forest.features[nodes]], forest.splits[nodes]
        holds = np.isnan(values) & forest.nan_is_true[nodes]
        for mode in kinds:
            test = np.isin(nodes + values * 1j, forest.members) if mode == _MEMBER else _TESTS[mode](values, splits)
            holds |= test & (modes == mode)
        nodes = forest.children[nodes, holds.view(np.uint8)]
    return nodes


def _scores(forest: Forest, x: Array) -> Array:
    x = np.atleast_2d(x)
    step = max(_PAIRS_AT_ONCE // len(forest.roots), 1)
    parts = []
    extreme: Any = {"MIN": np.fmin, "MAX": np.fmax}.get(forest.aggregate)
    for start in range(0, max(len(x), 1), step):
        votes = forest.votes[_leaves(forest, x[start : start + step])]
        parts.append(extreme.reduce(votes, 1) if extreme else np.nansum(votes, 1))
    scores = np.nan_to_num(np.concatenate(parts)) / (len(forest.roots) if forest.aggregate == "AVERAGE" else 1)
    scores += forest.base
    return scores if forest.complement is None else np.hstack([forest.complement - scores, scores])


@op("TreeEnsembleRegressor", domain=ML, factory=True)
def tree_regressor(**attributes: Any) -> Callable[[Array], Array]:
    forest = read_forest("TreeEnsembleRegressor", attributes)
    return lambda x: transformed(_scores(forest, x), forest.transform)


@op("TreeEnsembleClassifier", domain=ML, factory=True)
def tree_classifier(**attributes: Any) -> Callable[[Array], tuple[Array, Array]]:
    forest = read_forest("TreeEnsembleClassifier", attributes)

    def run(x: Array) -> tuple[Array, Array]:
        assert forest.labels is not None
        scores = _scores(forest, x)
        return forest.labels[scores.astype(np.float32).argmax(1)], transformed(scores, forest.transform)

    return run


@op("TreeEnsemble", domain=ML, factory=True)
def tree_ensemble(**attributes: Any) -> Callable[[Array], Array]:
    forest = read_forest("TreeEnsemble", attributes)
    return lambda x: TRANSFORMS[forest.transform](_scores(forest, x)).astype(x.dtype)
