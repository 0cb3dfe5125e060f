"""Merge products of one input with several matrices, such as Q, K and V, so that threads share one step evenly."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice_fused import primitives as p
from splice_fused.expr import RESULT
from splice_fused.primitives import Tensor
from splice_fused.sizes import hint

MAX_BIAS = 1 << 13  # Elements. Larger ones may be mapped, and their products are large enough as they are.


def _bias(op: p.Product) -> NDArray[Any] | None:
    """The product's bias, or None if its epilogue does more than add one. No bias is -0.0, which adds nothing."""
    columns = hint(op.output.shape[-1])
    if op.epilogue is RESULT:
        return np.full(columns, -0.0, np.float32)
    other = [arg for arg in op.epilogue.args if arg is not RESULT]
    if op.epilogue.op != "add" or len(other) != 1 or other[0].op != "load":
        return None
    array = other[0].payload.constant
    return array.reshape(-1) if array is not None and array.shape[-1:] == (array.size,) == (columns,) else None


def _by_one_matrix(op: p.Product) -> bool:
    """Whether it is a float product whose right factor is one constant matrix of moderate width."""
    weights = op.inputs[1].constant
    return not op.exact and weights is not None and weights.ndim == 2 and 0 < weights.shape[1] <= MAX_BIAS


def merge_siblings(flow: p.Flow) -> None:
    """Replace each family of products by one wide product and a Slice for each member. No tensor vanishes."""
    families: dict[Tensor, list[tuple[p.Product, NDArray[Any]]]] = defaultdict(list)
    for op in flow.primitives:
        if isinstance(op, p.Product) and _by_one_matrix(op) and (bias := _bias(op)) is not None:
            families[op.inputs[0]].append((op, bias))
    replacements: dict[p.Primitive, list[p.Primitive]] = {}
    for left, family in families.items():
        if len(family) < 2:
            continue
        first, _ = family[0]
        start, rank = 0, len(left.shape)
        bias = np.concatenate([each for _, each in family], dtype=np.float32)
        whole = Tensor((*left.shape[:-1], len(bias)), "float32")
        epilogue = RESULT + Tensor(bias.shape, "float32", bias).load()
        merged = p.Product([left, *(op.inputs[1] for op, _ in family)], whole, epilogue=epilogue, node=first.node)
        merged.precise = any(op.precise for op, _ in family)
        for op, own in family:
            part = p.Slice([whole], op.output, [*[0] * (rank - 1), start], [1] * rank, node=op.node)
            replacements[op] = [merged, part] if op is first else [part]
            merged.take_over(op)
            start += len(own)
    flow.primitives = [each for op in flow.primitives for each in replacements.get(op, [op])]
