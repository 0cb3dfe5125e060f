"""The heart of every attention operator, through torch's fused kernels wherever they give the same answer."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from splice_torch.ops.shape import broadcasts_to
from splice_torch.symbols import can_look_at, tracing

_VECTOR_BYTES = 16
_ABSORBING = 2.0**29  # Added to a number of this size, a float32 score is lost in the rounding.


class Mask(NamedTuple):
    """An additive mask in a form that no kernel overflows on, and that 16 bits can hold.

    Exporters hide keys by adding the lowest float. CUDA's kernels scale that to -inf, and so give 0 or NaN for a query
    with all keys hidden, whose weights should be equal. Here each row's largest number is 0, which softmax allows.
    """

    bias: Tensor
    factor: Tensor
    """For each query: 1; or 0 if the mask swallows its scores; or NaN if the mask makes its weights NaN."""


def tamed(mask: Tensor) -> Mask:
    if not mask.numel():
        return Mask(mask, mask.new_ones(()))
    top = mask.detach().amax(-1, keepdim=True)
    limit = _ABSORBING * (_ABSORBING if mask.dtype == torch.float64 else 1)
    return Mask(torch.where(top.isfinite(), mask - top, 0), (top.abs() < limit) + top * 0)


def _finite(*tensors: Tensor) -> bool:
    return all(math.isfinite(x.detach().sum(dtype=torch.float32)) for x in tensors)


def _suits_kernel(q: Tensor, k: Tensor) -> bool:
    """torch's CPU kernel answers some NaN with 0, so it gets only what has been seen to be finite."""
    return bool(k.numel()) and (not q.is_cpu or (can_look_at(q) and _finite(q, k)))


def _aligned(x: Tensor) -> Tensor:
    """CUDA's kernels read rows in vectors, and do not check that a view's rows allow it or are apart."""
    *outer, inner = x.stride()
    fits = inner == 1 and not x.data_ptr() % _VECTOR_BYTES
    if fits and all(stride and not stride * x.itemsize % _VECTOR_BYTES for stride in outer):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _by_kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    batch, heads, queries, size = q.shape
    if q.is_cuda and not tracing.get():
        q, k, v = map(_aligned, (q, k, v))
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)].expand(-1, -1, -1, k.shape[2])
    if heads == k.shape[1] or q.is_cpu or mask is None:
        return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=bool(heads != k.shape[1]))
    if queries == 1 and mask.shape[1] == 1:  # The heads that share their keys can pass for queries.
        y = _by_kernel(q.reshape(batch, k.shape[1], -1, size), k, v, mask, scale)
        return y.reshape(batch, heads, 1, v.shape[3])
    return _by_kernel(q, repeated(k, heads), repeated(v, heads), mask, scale)


def repeated(x: Tensor, heads: int) -> Tensor:
    """Keys or values, with a copy for each head of the queries."""
    if x.shape[1] == heads:
        return x
    return x[:, :, None].expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2).contiguous()


def product(q: Tensor, keys: Tensor) -> Tensor:
    """The scores before they are scaled, in at least float32. They may well exceed the range of float16."""
    wide = torch.promote_types(q.dtype, torch.float32)
    return q.to(wide) @ keys.to(wide)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, zeroing: bool = True) -> Tensor:
    """Attention over [batch, head, position, size]. With `zeroing`, a query whose scores are all -inf gives zeros.

    A mask is added to the scores, and may be of a wider type. One of booleans shows the keys that count.
    """
    # torch's CPU kernel checks none of this, and would read past the values' end.
    if not (q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3] and q.shape[3] == k.shape[3]):
        raise ValueError(f"queries, keys and values of shapes {[list(x.shape) for x in (q, k, v)]} do not match")
    if not k.shape[1] or q.shape[1] % k.shape[1]:
        raise ValueError(f"{q.shape[1]} heads of queries cannot share {k.shape[1]} heads of keys")
    if mask is not None and not broadcasts_to(mask.shape, (*q.shape[:3], k.shape[2])):
        raise ValueError(f"a mask of shape {list(mask.shape)} does not match the queries and keys")
    if not _suits_kernel(q, k):
        scores = product(q, repeated(k, q.shape[1]).mT) * (q.shape[-1] ** -0.5 if scale is None else scale)
        if mask is not None:
            scores = scores + (torch.where(mask, 0, -math.inf) if mask.dtype == torch.bool else mask)
        weights = scores.softmax(-1).to(q.dtype)
        weights = weights.masked_fill((scores == -math.inf).all(-1, keepdim=True), 0) if zeroing else weights
        return weights @ repeated(v, q.shape[1])
    if mask is None or (q.is_cpu and mask.dtype in (q.dtype, torch.bool)):
        return _by_kernel(q, k, v, mask, scale)
    if mask.dtype == torch.bool:
        return torch.where(mask.any(-1, keepdim=True), _by_kernel(q, k, v, mask, scale), 0)
    bias, factor = (each.to(q.dtype) for each in tamed(mask))
    y = _by_kernel(q * factor.nan_to_num(0), k, v, bias, scale) + factor * 0
    return y.masked_fill((mask == -math.inf).all(-1, keepdim=True), 0) if zeroing else y


def written_out(
    q: Tensor, keys: Tensor, v: Tensor, bias: Tensor | None, factor: Tensor | None, *, scale: float, zero_nan: bool
) -> Tensor:
    """softmax(q @ keys * scale + mask) @ v, for a `tamed` mask. With `zero_nan`, each NaN of the softmax is 0."""
    if q.ndim == keys.ndim == v.ndim == 3 and (bias is None or bias.ndim <= 3):  # The heads are among the batch.
        return written_out(q[None], keys[None], v[None], bias, factor, scale=scale, zero_nan=zero_nan)[0]
    alike = q.ndim == 4 and q.shape[:2] == keys.shape[:-2] == v.shape[:-2] and v.shape[-2] == keys.shape[-1]
    if alike and (bias is None or broadcasts_to(bias.shape, (*q.shape[:-1], keys.shape[-1]))):
        queries = q if factor is None else q * factor
        if _suits_kernel(queries, keys):
            y = _by_kernel(queries, keys.mT, v, bias, scale)
            if zero_nan and not (can_look_at(y) and _finite(y)):  # Weights of 0 still pass a NaN of v on.
                return torch.where(y.isnan(), (v.detach() * 0).sum(-2, keepdim=True), y)
            return y
    scores = product(q, keys) * scale
    weights = (scores if bias is None or factor is None else scores * factor + bias).softmax(-1).to(q.dtype)
    return (weights.nan_to_num(0) if zero_nan else weights) @ v
