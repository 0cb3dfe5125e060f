"""ai.onnx.ml: tree ensembles."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

import splice
from splice import Forest, Unsupported, read_forest
from splice_fused import primitives as p
from splice_fused.generate.trees import TOGETHER, VOTE_LANES
from splice_fused.lower.builder import Builder, constant, number, require
from splice_fused.lower.features import per_feature
from splice_fused.lower.linear import labelled, transformed
from splice_fused.lower.rules import ML, rule
from splice_fused.primitives import Tensor

_LEAF = 7
_ORDERINGS = {"BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "LEAF", 0, 1, 2, 3}


def _tables(forest: Forest) -> list[Tensor]:
    """The forest as the kernel reads it: roots, depths, nodes and votes.

    Every test becomes x <= threshold. Feature f is read at 2f, or at 2f + 1, where a NaN has become -inf.
    """
    leaf, strict, swapped = forest.modes == _LEAF, np.isin(forest.modes, (1, 2)), np.isin(forest.modes, (2, 3))
    if not (forest.splits > float(np.finfo(np.float32).min))[~leaf].all():
        raise Unsupported("no kernel for a threshold that is NaN or the lowest number")
    with np.errstate(over="ignore"):
        nearest = forest.splits.astype(np.float32)
    too_high = np.where(strict, nearest >= forest.splits, nearest > forest.splits)
    nodes = np.zeros((len(leaf) + 1, 4), np.int32)  # The last is a leaf without votes, which fills up the last group.
    nan_is_low = forest.nan_is_true != swapped
    nodes[:-1, 0] = 2 * forest.features + np.where(nan_is_low, 1, 0)
    nodes[:-1, 1] = np.where(too_high, np.nextafter(nearest, np.float32(-np.inf)), nearest).view(np.int32)
    nodes[:-1, 2:] = 4 * np.where(swapped[:, None], forest.children[:, ::-1], forest.children)
    nodes[-1, 2:] = 4 * len(leaf)
    heights = np.zeros(len(nodes), np.int32)
    for _ in range(forest.depth):
        heights[:-1] = np.where(leaf, 0, heights[forest.children].max(1) + 1)
    roots = np.pad(forest.roots, (0, -len(forest.roots) % TOGETHER), constant_values=len(leaf))
    roots = roots[np.argsort(heights[roots], kind="stable")]
    votes = np.pad(np.nan_to_num(forest.votes), [(0, 1), (0, -forest.votes.shape[1] % VOTE_LANES)])
    return list(map(constant, [(4 * roots).astype(np.int32), heights[roots[TOGETHER - 1 :: TOGETHER]], nodes, votes]))


def _plain(node: ir.Node, ctx: splice.Context) -> str | None:
    a = ctx.attributes(node)
    if not set(np.ravel(a.get("nodes_modes", ())).tolist()) <= _ORDERINGS:
        return "trees have a kernel only for <, <=, > and >="
    summed = a.get("aggregate_function", "SUM") in ("SUM", "AVERAGE", 0, 1)
    simple = a.get("post_transform", "NONE") in ("NONE", "SOFTMAX", "LOGISTIC", 0, 1, 2)
    return None if summed and simple else "no kernel for its aggregate or its post_transform"


def _register(op_type: str) -> None:
    @rule(op_type, domain=ML, outputs=None, text=True, check=_plain)
    def lower(b: Builder, x: Tensor, **attributes: Any) -> list[Tensor]:
        forest = b.once("forest", lambda: read_forest(op_type, attributes))
        require(
            len(x.shape) in (1, 2) and x.shape[-1] > int(forest.features.max()),
            "the trees read more features than there are",
        )
        rows, width = x.shape if len(x.shape) == 2 else (1, x.shape[0])
        column = b.reshape(x, (rows, width, 1))
        lowered = b.map(column.load().apply("equal", column.load(), dtype="bool").where(column.load(), -math.inf))
        features = b.reshape(b.concat([column, lowered], 2), (rows, 2 * width))
        tables = b.once("tables", lambda: _tables(forest))
        sums = b.add(p.Trees([features, *tables], Tensor((rows, len(forest.base)), "float32")))
        mean = sums.load() / number(len(forest.roots)) if forest.aggregate == "AVERAGE" else sums.load()
        scores = b.map(mean + per_feature(sums, forest.base.tolist()).load())
        if forest.complement is not None:
            scores = b.concat([b.map(number(forest.complement) - scores.load()), scores], 1)
        y = transformed(b, scores, forest.transform)
        return [y] if forest.labels is None else [labelled(b, scores, forest.labels.tolist()), y]


for _name in ("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"):
    _register(_name)
