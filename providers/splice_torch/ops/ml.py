"""ai.onnx.ml: tree ensembles, linear models, and the steps that usually come before them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from splice import read_forest
from splice.errors import Unsupported
from splice_torch.faults import positions
from splice_torch.memory import from_array
from splice_torch.staging import staged
from splice_torch.table import ML, Kind, op, option_of

_TESTS = [torch.le, torch.lt, torch.ge, torch.gt, torch.eq, torch.ne]
_TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda x: x,
    "SOFTMAX": lambda x: x.softmax(-1),
    "LOGISTIC": torch.sigmoid,
    "SOFTMAX_ZERO": lambda x: x.masked_fill(x.abs() <= 1e-7, -math.inf).softmax(-1).nan_to_num(),
    "PROBIT": torch.special.ndtri,
}
_PAIRS_AT_ONCE = 1 << 22  # Of a row and a tree. Bounds the working memory.


@op("Imputer", domain=ML, floats=True)
def imputer(x: Tensor, *, imputed_value_floats: Sequence[float], replaced_value_float: float) -> Tensor:
    missing = x.isnan() if math.isnan(replaced_value_float) else x == replaced_value_float
    return torch.where(missing, staged(np.float32(imputed_value_floats), x.device).to(x.dtype), x)  # type: ignore[arg-type]


@op("Scaler", domain=ML, floats=True)
def scaler(x: Tensor, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Tensor:
    shift, factor = staged(np.array(np.broadcast_arrays(offset, scale), np.float32), x.device)
    return ((x - shift) * factor).float()


@op("ArrayFeatureExtractor", Kind.MOVE, domain=ML)
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    return _rows(x).index_select(-1, positions(indices, x.shape[-1]).reshape(-1))


@op("Binarizer", domain=ML)
def binarizer(x: Tensor, *, threshold: float) -> Tensor:
    return ((x if x.is_floating_point() else x.double()) > threshold).to(x.dtype)


@op("Normalizer", domain=ML)
def normalizer(x: Tensor, *, norm: str) -> Tensor:
    x = x.double()  # The squares and sums of float32 values may leave its range.
    norms = {"MAX": lambda: x.amax(-1), "L1": lambda: x.abs().sum(-1), "L2": lambda: (x * x).sum(-1).sqrt()}
    divisor = option_of(norms, norm, "norm")()[..., None]
    return (x / torch.where(divisor == 0, 1, divisor)).float()


@op("FeatureVectorizer", domain=ML)
def feature_vectorizer(*inputs: Tensor, inputdimensions: list[int]) -> Tensor:
    tables = zip((_rows(x).flatten(1).float() for x in inputs), inputdimensions, strict=True)
    return torch.cat([functional.pad(x, (0, width - x.shape[1])) for x, width in tables], 1)


def _rows(x: Tensor) -> Tensor:
    return x if x.ndim > 1 else x.reshape(1, -1)


def _affine(
    coefficients: Sequence[float], intercepts: Sequence[float], device: torch.device
) -> Callable[[Tensor], Tensor]:
    weights, bias = (
        torch.tensor(each, dtype=torch.float32, device=device) for each in (coefficients, intercepts or [0])
    )

    def run(x: Tensor) -> Tensor:
        y = _rows(x).float() @ weights.reshape(-1, x.shape[-1]).T
        return y + bias.expand(y.shape)

    return run


@op("LinearRegressor", Kind.HEAVY, domain=ML, factory=True, eager=True)
def linear_regressor(
    *,
    coefficients: list[float],
    targets: int,
    post_transform: str,
    intercepts: Sequence[float] = (),
    device: torch.device,
) -> Callable[[Tensor], Tensor]:
    affine = _affine(coefficients, intercepts, device)
    transform = option_of(_TRANSFORMS, post_transform, "post_transform")
    return lambda x: transform(affine(x))


@op("LinearClassifier", Kind.HEAVY, domain=ML, factory=True, eager=True)
def linear_classifier(
    *,
    coefficients: list[float],
    post_transform: str,
    multi_class: int,
    classlabels_ints: Sequence[int] = (),
    intercepts: Sequence[float] = (),
    device: torch.device,
) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    if not classlabels_ints:
        raise ValueError("it has no classlabels")
    affine, labels = _affine(coefficients, intercepts, device), torch.tensor(classlabels_ints, device=device)
    transform = option_of(_TRANSFORMS, post_transform, "post_transform")

    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        scores = affine(x)
        if scores.shape[1] > len(classlabels_ints):
            raise ValueError(f"it has {scores.shape[1]} scores for {len(classlabels_ints)} labels")
        scores = torch.cat([-scores, scores], 1) if scores.shape[1] == 1 and len(classlabels_ints) == 2 else scores
        return labels[scores.argmax(1)], transform(scores)

    return run


def _ensemble(op_type: str, *, device: torch.device, **attributes: Any) -> Callable[[Tensor], tuple[Tensor, ...]]:
    forest = read_forest(op_type, attributes)
    if len(forest.members) or forest.aggregate in ("MIN", "MAX"):
        raise Unsupported("sets of values, and the aggregates MIN and MAX, are not implemented")
    kinds = [mode for mode in range(len(_TESTS)) if (forest.modes == mode).any()]
    arrays = [forest.roots, forest.modes, forest.features, forest.splits, forest.nan_is_true, forest.children]
    arrays += [np.nan_to_num(forest.votes), forest.base, np.zeros(0) if forest.labels is None else forest.labels]
    roots, modes, features, splits, nan_is_true, children, votes, base, labels = (
        from_array(array).to(device) for array in arrays
    )
    trees, last_feature = len(forest.roots), int(forest.features.max())
    step = max(_PAIRS_AT_ONCE // trees, 1)

    def total_votes(rows: Tensor) -> Tensor:
        nodes = roots.expand(rows.shape[0], -1)
        for _ in range(forest.depth):
            values = rows.gather(1, features[nodes])
            holds = values.isnan() & nan_is_true[nodes]
            for mode in kinds:
                holds = holds | (_TESTS[mode](values, splits[nodes]) & (modes[nodes] == mode))
            nodes = children[nodes, holds.long()]
        return votes[nodes].sum(1)

    def run(x: Tensor) -> tuple[Tensor, ...]:
        if x.shape[-1] <= last_feature:
            raise ValueError(f"the trees read feature {last_feature}, and the input has {x.shape[-1]}")
        rows = x.reshape(-1, x.shape[-1]).double()
        parts = [rows] if rows.shape[0] <= step else torch.split(rows, step)
        scores = torch.cat([total_votes(part) for part in parts])
        scores = scores / (trees if forest.aggregate == "AVERAGE" else 1) + base
        scores = scores if forest.complement is None else torch.cat([forest.complement - scores, scores], 1)
        y = _TRANSFORMS[forest.transform](scores).to(x.dtype if op_type == "TreeEnsemble" else torch.float32)
        return (y,) if forest.labels is None else (labels[scores.float().argmax(1)], y)

    return run


for _name in ("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"):
    op(_name, Kind.HEAVY, domain=ML, factory=True, eager=True)(partial(_ensemble, _name))
