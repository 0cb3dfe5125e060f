"""ai.onnx.ml: tree ensembles. All rows descend all trees together, one level at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from splice_numpy.ops.ml_features import listed
from splice_numpy.ops.ml_linear import TRANSFORMS, transformed
from splice_numpy.table import ML, Array, choose, op

_MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER", "LEAF"]
_TESTS = [np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal]
_MEMBER, _LEAF = 6, 7
_PAIRS_AT_ONCE = 1 << 16  # Of a row and a tree. Bounds the working memory.


@dataclass(frozen=True)
class _Forest:
    """Arrays by node. A leaf leads to itself."""

    roots: Array
    modes: Array
    features: Array
    splits: Array
    nan_is_true: Array
    children: Array  # [node, (false, true)]
    members: Array  # node + value * 1j, for each value in a node's set.
    votes: Array  # [node, target], NaN where a node has none.

    def leaves(self, x: Array) -> Array:
        rows, nodes = np.arange(len(x))[:, None], np.broadcast_to(self.roots, (len(x), len(self.roots)))
        kinds = [mode for mode in range(_LEAF) if (self.modes == mode).any()]
        for _ in range(len(self.modes) + 1):
            modes = self.modes[nodes]
            if (modes == _LEAF).all():
                return nodes
            values, splits = x[rows, self.features[nodes]], self.splits[nodes]
            holds = np.isnan(values) & self.nan_is_true[nodes]
            for mode in kinds:
                test = np.isin(nodes + values * 1j, self.members) if mode == _MEMBER else _TESTS[mode](values, splits)
                holds |= test & (modes == mode)
            nodes = self.children[nodes, holds.view(np.uint8)]
        raise ValueError("a tree has a cycle")

    def scores(self, x: Array, aggregate: str) -> Array:
        """NaN for a target that no tree voted for."""
        x, step, parts = np.atleast_2d(x), max(_PAIRS_AT_ONCE // len(self.roots), 1), []
        extreme: Any = choose(
            {"SUM": None, "AVERAGE": None, "MIN": np.fmin, "MAX": np.fmax}, aggregate, "the aggregate"
        )
        for start in range(0, max(len(x), 1), step):
            votes = self.votes[self.leaves(x[start : start + step])]
            parts.append(
                extreme.reduce(votes, 1) if extreme else np.where(np.isnan(votes).all(1), np.nan, np.nansum(votes, 1))
            )
        return np.concatenate(parts) / (len(self.roots) if aggregate == "AVERAGE" else 1)


def _numbers(attributes: Mapping[str, Any], name: str) -> Array:
    return np.asarray(attributes.get(f"{name}_as_tensor", attributes.get(name, ())), np.float64)


def _flags(attributes: Mapping[str, Any], count: int) -> Array:
    return np.resize(np.array(attributes.get("nodes_missing_value_tracks_true") or [0], bool), count)


def _forest(a: Mapping[str, Any], prefix: str, targets: int) -> _Forest:
    """The older form, in which nodes have ids within their tree."""
    needed = [f"nodes_{name}" for name in ("treeids", "nodeids", "modes", "featureids", "truenodeids", "falsenodeids")]
    if missing := [
        name for name in (*needed, f"{prefix}_treeids", f"{prefix}_nodeids", f"{prefix}_ids") if name not in a
    ]:
        raise ValueError(f"it lacks {missing}")
    trees = np.array(a["nodes_treeids"])
    keys = trees << 32 | a["nodes_nodeids"]
    order = np.argsort(keys)

    def find(tree: Any, node: Any) -> Array:
        wanted = np.array(tree, np.int64) << 32 | np.array(node, np.int64)
        found = order[np.searchsorted(keys, wanted, sorter=order).clip(max=len(keys) - 1)]
        if (keys[found] != wanted).any():
            raise ValueError("it refers to a node that does not exist")
        return found

    modes = np.array([_MODES.index(mode) for mode in a["nodes_modes"]])
    leaf = modes == _LEAF
    children = [
        find(trees, np.where(leaf, a["nodes_nodeids"], a[f"nodes_{side}nodeids"])) for side in ("false", "true")
    ]
    where = find(a[f"{prefix}_treeids"], a[f"{prefix}_nodeids"]), a[f"{prefix}_ids"]
    votes = np.full((len(keys), targets), np.nan)
    votes[where] = 0
    np.add.at(votes, where, _numbers(a, f"{prefix}_weights"))
    roots, features = np.unique(trees, return_index=True)[1], np.where(leaf, 0, a["nodes_featureids"])
    splits = _numbers(a, "nodes_values")
    return _Forest(roots, modes, features, splits, _flags(a, len(keys)), np.stack(children, 1), np.empty(0), votes)


@op("TreeEnsembleRegressor", domain=ML, factory=True)
def tree_regressor(
    *, aggregate_function: str, post_transform: str, n_targets: int = 1, **attributes: Any
) -> Callable[[Array], Array]:
    forest, base = _forest(attributes, "target", n_targets), np.resize(_numbers(attributes, "base_values"), n_targets)
    return lambda x: transformed(np.nan_to_num(forest.scores(x, aggregate_function)) + base, post_transform)


@op("TreeEnsembleClassifier", domain=ML, factory=True)
def tree_classifier(*, post_transform: str, **attributes: Any) -> Callable[[Array], tuple[Array, Array]]:
    labels, base = listed(attributes, "classlabels"), _numbers(attributes, "base_values")
    forest = _forest(attributes, "class", len(labels))
    # With two classes, exporters store one score: a probability if no weight is negative, and else a margin.
    single = len(labels) == 2 and len(set(attributes["class_ids"])) == 1
    probability = (_numbers(attributes, "class_weights") >= 0).all() and post_transform in ("NONE", "PROBIT")

    def run(x: Array) -> tuple[Array, Array]:
        scores = np.nan_to_num(forest.scores(x, "SUM"))
        if single:
            score = scores.sum(1) + base[-1:].sum()
            scores = np.stack([1 - score if probability else -score, score], 1)
        else:
            scores += np.resize(base, len(labels))
        return labels[scores.astype(np.float32).argmax(1)], transformed(scores, post_transform)

    return run


@op("TreeEnsemble", domain=ML, factory=True)
def tree_ensemble(*, aggregate_function: int, post_transform: int, **a: Any) -> Callable[[Array], Array]:
    """Leaves are listed apart from the nodes. Here they follow them."""
    inner, count = len(a["nodes_modes"]), len(a["leaf_targetids"])
    sides = [
        np.add(a[f"nodes_{side}nodeids"], np.multiply(a[f"nodes_{side}leafs"], inner)) for side in ("false", "true")
    ]
    own = np.arange(inner, inner + count)
    votes = np.full((inner + count, a.get("n_targets", max(a["leaf_targetids"]) + 1)), np.nan)
    votes[own, a["leaf_targetids"]] = a["leaf_weights"]
    values = np.asarray(a.get("membership_values", ()), np.float64)  # Each node's set ends with a NaN.
    ends = np.isnan(values)
    members = np.flatnonzero(a["nodes_modes"] == _MEMBER)[np.cumsum(ends)[~ends]] + values[~ends] * 1j
    features, splits, flags = (
        np.pad(x, (0, count)) for x in (a["nodes_featureids"], a["nodes_splits"], _flags(a, inner))
    )
    children = np.stack([np.append(side, own) for side in sides], 1)
    modes = np.append(a["nodes_modes"], [_LEAF] * count)
    forest = _Forest(np.array(a["tree_roots"]), modes, features, splits, flags, children, members, votes)
    aggregate = ["AVERAGE", "SUM", "MIN", "MAX"][aggregate_function]
    transform = list(TRANSFORMS.values())[post_transform]
    return lambda x: transform(np.nan_to_num(forest.scores(x, aggregate))).astype(x.dtype)
