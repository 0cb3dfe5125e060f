"""Exact products and convolutions of 8-bit integers.

They run on the hardware's int8 product where there is one that fits. Otherwise they run in float64, which holds
their sums exactly.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from splice import window_axes
from splice_torch.ops.conv import channels_last, conv
from splice_torch.ops.windows import windows
from splice_torch.table import Arrange

# Without VNNI torch has only a plain loop. And when oneDNN is told to avoid VNNI, its sums of pairs saturate.
_CPU_MULTIPLIES_BYTES = (
    torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    and torch.cpu._is_vnni_supported()
    and not any(os.environ.get(f"{prefix}_MAX_CPU_ISA") for prefix in ("ONEDNN", "DNNL", "MKLDNN"))
)
_MAX_DEPTH = 1 << 16  # Of a sum that cannot leave int32, even where oneDNN makes one factor unsigned.
_CUDA_ROWS = 32  # cuBLAS refuses few rows, and on some GPUs odd counts.


def _multiplies_bytes(a: Tensor, depth: int, columns: int) -> bool:
    fits = 0 < depth <= _MAX_DEPTH and columns > 0 and depth % 8 == 0 and columns % 8 == 0
    return fits and a.numel() > 0 and (_CPU_MULTIPLIES_BYTES or not a.is_cpu)


def _signed(x: Tensor) -> Tensor:
    """int8 as it is, and uint8 less 128."""
    return x if x.dtype == torch.int8 else (x ^ 128).view(torch.int8)


def _signed_zero(zero: Tensor | None, like: Tensor) -> Tensor | None:
    """The zero point of `_signed(like)`, as int32."""
    if zero is None:
        return None if like.dtype == torch.int8 else like.new_full((), -128, dtype=torch.int32)
    return zero.int() if like.dtype == torch.int8 else zero.int() - 128


def arranged_weights(weights: int, zero: int, *, transposed: str = "") -> Arrange:
    """Arranges the constant weights at this position as the int8 product reads them: signed, and output by output.

    transposed: an attribute which says that a matrix has its outputs first, as the filters of a convolution do.
    """

    def arrange(constants: Sequence[Tensor | None], attributes: Mapping[str, Any]) -> dict[int, Callable[[], Tensor]]:
        w, w_zero = constants[weights], constants[zero] if zero < len(constants) else None
        if w is None or w.ndim < 2:
            return {}
        depth = 1 if attributes.get(transposed) else -2
        return _forms(w, w_zero, depth, weights, zero)

    return arrange


def arranged_filters(weights: int, zero: int) -> Arrange:
    """As `arranged_weights`, for the filters of a convolution, which become channels-last."""

    def arrange(constants: Sequence[Tensor | None], _: Mapping[str, Any]) -> dict[int, Callable[[], Tensor]]:
        w, w_zero = constants[weights], constants[zero] if zero < len(constants) else None
        return {} if w is None or w.ndim < 3 else _forms(w, w_zero, 1, weights, zero)

    return arrange


def _forms(
    w: Tensor, zero: Tensor | None, depth: int, position: int, zero_position: int
) -> dict[int, Callable[[], Tensor]]:
    """The weights with the axis `depth` innermost. They become signed if a constant zero point can move with them."""

    def laid_out(x: Tensor) -> Tensor:
        return x.movedim(depth, -1).contiguous().movedim(-1, depth)

    if zero is None or zero.dtype != w.dtype:
        return {position: lambda: laid_out(w)}
    return {position: lambda: laid_out(_signed(w)), zero_position: lambda: _signed(zero)}


def _byte_product(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    a_zero, b_zero = _signed_zero(a_zero, a), _signed_zero(b_zero, b)
    a, (depth, columns) = _signed(a), b.shape
    rows = a.reshape(-1, depth)
    count = rows.shape[0]
    # Added rows of ones give the sums of b's columns, without another pass over b.
    added = _CUDA_ROWS - count % _CUDA_ROWS if a.is_cuda else 1
    rows = torch.cat([rows, rows.new_ones(added, depth)])
    products = torch._int_mm(rows, _signed(b).T.contiguous().T)
    y = products[:count].reshape(*a.shape[:-1], columns)
    if a_zero is not None:
        y.sub_(a_zero * products[-1])
    if b_zero is not None:
        sums = a.sum(-1, keepdim=True, dtype=torch.int32)
        y.addcmul_(sums if a_zero is None else sums - depth * a_zero, b_zero, value=-1)
    return y


def _centred(x: Tensor, zero: Tensor | None) -> Tensor:
    return x.double() if zero is None else x.double() - zero


def product(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """(a - a_zero) @ (b - b_zero) as int32. The zero points broadcast to their matrices."""
    per_row = a_zero is None or a_zero.ndim == 0 or (a_zero.ndim <= a.ndim and a_zero.shape[-1] == 1)
    per_column = b_zero is None or b_zero.ndim < 2
    plain = a.ndim >= 2 and b.ndim == 2 and a.shape[-1] == b.shape[0] and per_row and per_column
    if plain and _multiplies_bytes(a, *b.shape):
        return _byte_product(a, b, a_zero, b_zero)
    return (_centred(a, a_zero) @ _centred(b, b_zero)).long().int()


def convolution(
    x: Tensor, w: Tensor, x_zero: Tensor | None, w_zero: Tensor | None, *, group: int = 1, **window: Any
) -> Tensor:
    """The convolution of x - x_zero with w - w_zero, as int32. `x_zero` is 0-d, and `w_zero` 0-d or one per filter."""
    kernel = list(w.shape[2:])
    plain = group == 1 and x.ndim == w.ndim > 2 and x.shape[1] == w.shape[1] and (x_zero is None or x_zero.ndim == 0)
    if not (
        plain
        and list(window.get("kernel_shape") or kernel) == kernel
        and _multiplies_bytes(x, math.prod(w.shape[1:]), w.shape[0])
    ):
        w_zero = None if w_zero is None else w_zero.reshape(-1, *[1] * (w.ndim - 1))
        y = conv(_centred(x, x_zero), _centred(w, w_zero), group=group, **window)
        return y.round().long().int()  # cuDNN may convolve by transforms, which round.
    axes = window_axes(x.shape[2:], kernel, window)
    # The padding must hold the zero point, which is a tensor. It gets there by an exclusive or before and after.
    image = x if x_zero is None else x ^ x_zero
    patches = windows(channels_last(image), axes).movedim(1, -1).flatten(x.ndim - 1)
    patches = patches if x_zero is None else patches ^ x_zero
    return _byte_product(patches, w.movedim(1, -1).flatten(1).T, x_zero, w_zero).movedim(-1, 1)
