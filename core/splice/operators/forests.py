"""The three tree-ensemble operators in one checked form, resolved once for every provider."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice.errors import InvalidArgument

Array = NDArray[Any]

_MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER", "LEAF"]
_MEMBER, _LEAF = 6, 7
_AGGREGATES = ["AVERAGE", "SUM", "MIN", "MAX"]
_TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]


@dataclass(frozen=True)
class Forest:
    """A tree ensemble as arrays, most of them indexed by node.

    A target's score is its leaves' aggregated votes, or 0 without any, plus its `base`.
    """

    roots: Array
    modes: Array
    """Each node's test. 0 to 5: the feature is <=, <, >=, >, == or != the split. 6: it is a member. 7: a leaf."""
    features: Array
    splits: Array
    nan_is_true: Array
    children: Array
    """[node, (false, true)]. A leaf leads to itself."""
    members: Array
    """node + value * 1j, for each value in a node's set."""
    votes: Array
    """[node, target], NaN where a node has none."""
    base: Array
    aggregate: str = "SUM"
    transform: str = "NONE"
    """The function that is applied to the scores last."""
    depth: int = 0
    """The number of steps on the longest way from a root to a leaf."""
    labels: Array | None = None
    """A classifier's labels. The first highest score, rounded to float32, wins."""
    complement: float | None = None
    """If set, two classes share one score s, and get `complement - s` and s."""


def read_forest(op_type: str, attributes: Mapping[str, Any]) -> Forest:
    """The forest in the attributes of a TreeEnsemble, TreeEnsembleClassifier or TreeEnsembleRegressor."""
    read = {"TreeEnsemble": _ensemble, "TreeEnsembleClassifier": _classifier, "TreeEnsembleRegressor": _regressor}
    try:
        forest = read[op_type](attributes)
        if forest.aggregate not in _AGGREGATES or forest.transform not in _TRANSFORMS:
            raise ValueError(f"the aggregate must be one of {_AGGREGATES}, and post_transform one of {_TRANSFORMS}")
        by_node = (forest.features, forest.splits, forest.nan_is_true, forest.children, forest.votes)
        if any(len(each) != len(forest.modes) for each in by_node) or not len(forest.roots):
            raise ValueError("its lists of nodes are empty, or differ in length")
        if min(each.min() for each in (forest.features, forest.children, forest.roots)) < 0:
            raise ValueError("a feature's or a node's number is negative")
        return replace(forest, depth=_depth(forest))
    except KeyError as error:
        raise InvalidArgument(f"it lacks the attribute {error}.") from None
    except (ValueError, IndexError) as error:
        raise InvalidArgument(f"{error}.") from None


def _depth(forest: Forest) -> int:
    nodes = forest.roots
    for depth in range(len(forest.modes) + 1):
        inner = nodes[forest.modes[nodes] != _LEAF]
        if not len(inner):
            return depth
        nodes = np.array(sorted(set(forest.children[inner].flat)))
    raise ValueError("a tree has a cycle")


def _numbers(a: Mapping[str, Any], name: str) -> Array:
    return np.asarray(a.get(f"{name}_as_tensor", a.get(name, ())), np.float64)


def _flags(a: Mapping[str, Any], count: int) -> Array:
    return np.resize(np.array(a.get("nodes_missing_value_tracks_true") or [0], bool), count)


def _by_ids(a: Mapping[str, Any], prefix: str, targets: int) -> Forest:
    """Read the older form, in which nodes have ids within their tree."""
    trees = np.array(a["nodes_treeids"], np.int64)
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
    sides = [find(trees, np.where(leaf, a["nodes_nodeids"], a[f"nodes_{side}nodeids"])) for side in ("false", "true")]
    where = find(a[f"{prefix}_treeids"], a[f"{prefix}_nodeids"]), a[f"{prefix}_ids"]
    votes = np.full((len(keys), targets), np.nan)
    votes[where] = 0
    np.add.at(votes, where, _numbers(a, f"{prefix}_weights"))
    return Forest(
        roots=np.unique(trees, return_index=True)[1],
        modes=modes,
        features=np.where(leaf, 0, a["nodes_featureids"]),
        splits=_numbers(a, "nodes_values"),
        nan_is_true=_flags(a, len(keys)),
        children=np.stack(sides, 1),
        members=np.empty(0),
        votes=votes,
        base=np.resize(_numbers(a, "base_values"), targets),
        transform=a["post_transform"],
    )


def _regressor(a: Mapping[str, Any]) -> Forest:
    return replace(_by_ids(a, "target", a.get("n_targets", 1)), aggregate=a["aggregate_function"])


def _classifier(a: Mapping[str, Any]) -> Forest:
    names = a.get("classlabels_strings")
    labels = np.array(names, object) if names else np.array(a["classlabels_int64s"], np.int64)
    forest = replace(_by_ids(a, "class", len(labels)), labels=labels)
    if len(labels) != 2 or len(set(a["class_ids"])) != 1:
        return forest
    # With two classes, exporters store one score: a probability if no weight is negative, and else a margin.
    probability = (_numbers(a, "class_weights") >= 0).all() and forest.transform in ("NONE", "PROBIT")
    votes = forest.votes[:, a["class_ids"][:1]]
    return replace(forest, votes=votes, base=forest.base[-1:], complement=float(probability))


def _ensemble(a: Mapping[str, Any]) -> Forest:
    """Read a TreeEnsemble. It lists its leaves apart from its nodes, and in the forest they follow them."""
    inner, count = len(a["nodes_modes"]), len(a["leaf_targetids"])
    sides = [np.add(a[f"nodes_{s}nodeids"], np.multiply(a[f"nodes_{s}leafs"], inner)) for s in ("false", "true")]
    own = np.arange(inner, inner + count)
    votes = np.full((inner + count, a.get("n_targets", max(a["leaf_targetids"]) + 1)), np.nan)
    votes[own, a["leaf_targetids"]] = a["leaf_weights"]
    values = np.asarray(a.get("membership_values", ()), np.float64)  # Each node's set ends with a NaN.
    ends = np.isnan(values)
    if not np.isin(a["nodes_modes"], range(_LEAF)).all():
        raise ValueError("a node's mode is unknown")
    return Forest(
        roots=np.array(a["tree_roots"], np.int64),
        modes=np.append(a["nodes_modes"], [_LEAF] * count),
        features=np.pad(a["nodes_featureids"], (0, count)),
        splits=np.pad(a["nodes_splits"].astype(np.float64), (0, count)),
        nan_is_true=np.pad(_flags(a, inner), (0, count)),
        children=np.stack([np.append(side, own) for side in sides], 1),
        members=np.flatnonzero(a["nodes_modes"] == _MEMBER)[np.cumsum(ends)[~ends]] + values[~ends] * 1j,
        votes=votes,
        base=np.zeros(votes.shape[1]),
        aggregate=_AGGREGATES[a["aggregate_function"]],
        transform=_TRANSFORMS[a["post_transform"]],
    )
