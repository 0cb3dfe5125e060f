"""ai.onnx.ml: tree ensembles, and the steps that usually come before them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splice import read_forest
from splice.errors import Unsupported
from splice_torch.memory import from_array
from splice_torch.staging import staged
from splice_torch.table import ML, Kind, op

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


def _ensemble(op_type: str, **attributes: Any) -> Callable[[Tensor], tuple[Tensor, ...]]:
    forest = read_forest(op_type, attributes)
    if len(forest.members) or forest.aggregate in ("MIN", "MAX"):
        raise Unsupported("sets of values, and the aggregates MIN and MAX, are not implemented")
    kinds = [mode for mode in range(len(_TESTS)) if (forest.modes == mode).any()]
    arrays = [forest.roots, forest.modes, forest.features, forest.splits, forest.nan_is_true, forest.children]
    arrays += [np.nan_to_num(forest.votes), forest.base, np.zeros(0) if forest.labels is None else forest.labels]
    uploaded: list[Tensor] = []

    def run(x: Tensor) -> tuple[Tensor, ...]:
        if not uploaded:
            uploaded[:] = [from_array(array).to(x.device) for array in arrays]
        roots, modes, features, splits, nan_is_true, children, votes, base, labels = uploaded
        if x.shape[-1] <= forest.features.max():
            raise ValueError(f"the trees read feature {forest.features.max()}, and the input has {x.shape[-1]}")
        parts = []
        for rows in x.reshape(-1, x.shape[-1]).double().split(max(_PAIRS_AT_ONCE // len(roots), 1)):  # type: ignore[no-untyped-call]
            nodes = roots.expand(len(rows), -1)
            for _ in range(forest.depth):
                values = rows.gather(1, features[nodes])
                holds = values.isnan() & nan_is_true[nodes]
                for mode in kinds:
                    holds = holds | (_TESTS[mode](values, splits[nodes]) & (modes[nodes] == mode))
                nodes = children[nodes, holds.long()]
            parts.append(votes[nodes].sum(1))
        scores = torch.cat(parts) / (len(roots) if forest.aggregate == "AVERAGE" else 1) + base
        scores = scores if forest.complement is None else torch.cat([forest.complement - scores, scores], 1)
        y = _TRANSFORMS[forest.transform](scores).to(x.dtype if op_type == "TreeEnsemble" else torch.float32)
        return (y,) if forest.labels is None else (labels[scores.float().argmax(1)], y)

    return run


for _name in ("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"):
    op(_name, Kind.HEAVY, domain=ML, factory=True)(partial(_ensemble, _name))
