"""Products with a constant matrix: packed for the CPU, and joined where several read one input."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

import splice
from splice_torch.calls import Call, changed
from splice_torch.memory import CPU, from_array
from splice_torch.ops import packed
from splice_torch.options import Options
from splice_torch.passes import onednn
from splice_torch.table import Kind, Traits
from splice_torch.types import declared_type
from splice_torch.weights import Weight

MAX_JOINED = 3  # Queries, keys and values. More would keep results alive long before they are read.
MIN_PACKED = 4096  # Elements. A smaller matrix gains less than the 15 microseconds that a call of oneDNN costs.


@dataclass(frozen=True)
class _Linear:
    call: Call
    dtype: torch.dtype
    shape: tuple[int, int]
    """[outputs, inputs], as `matrix` gives it."""
    sources: Sequence[NDArray[Any] | None]
    form: Hashable
    matrix: Callable[[], Tensor]
    bias: NDArray[Any] | None


def prepared(calls: Sequence[Call], ctx: splice.Context, options: Options, joining: bool) -> list[Call]:
    groups: list[list[_Linear]] = []
    open_groups: dict[Hashable, list[_Linear]] = {}
    for linear in filter(None, (_read(call, ctx) for call in calls)):
        key = linear.call.inputs[0], linear.dtype, linear.shape[1], linear.bias is None
        if not joining or key not in open_groups or len(open_groups[key]) == MAX_JOINED:
            open_groups[key] = []
            groups.append(open_groups[key])
        open_groups[key].append(linear)
    changes: dict[Call, Call | None] = {}
    for group in groups:
        if call := _call(group, options):
            changes |= {linear.call: None for linear in group} | {group[0].call: call}
    return changed(calls, changes)


def _read(call: Call, ctx: splice.Context) -> _Linear | None:
    if call.operator not in ("Gemm", "Linear", "MatMul", "MatMulNBits") or len(call.values) < 2:
        return None
    dtype = call.floats or declared_type(call.values[0])
    arrays = call.constants(ctx)[1:]
    if dtype is None or sum(array is not None for array in arrays) < len(call.values) - 1:
        return None
    weights, attributes = arrays[0], ctx.attributes(call.node)
    assert weights is not None
    if call.operator == "MatMulNBits":
        sources, bias = [*arrays, None][:3], [*arrays, None, None, None][4]
        shape, form = (attributes["N"], attributes["K"]), repr(attributes)
        linear = _Linear(call, dtype, shape, sources, form, partial(_dequantized, sources, attributes), bias)
    else:
        is_gemm = call.operator == "Gemm"
        if weights.ndim != 2 or (
            is_gemm and (attributes["transA"], attributes["alpha"], attributes["beta"]) != (0, 1, 1)
        ):
            return None
        is_turned = not (is_gemm and attributes["transB"])
        matrix = weights.T if is_turned else weights
        linear = _Linear(
            call, dtype, matrix.shape, [weights], is_turned, partial(from_array, matrix), [*arrays, None][1]
        )
    fits = linear.bias is None or linear.bias.shape == linear.shape[:1]
    return linear if fits and all(linear.shape) else None


def _dequantized(sources: Sequence[NDArray[Any] | None], attributes: Any) -> Tensor:
    blocks, scales, zeros = (None if each is None else from_array(each) for each in sources)
    assert blocks is not None and scales is not None
    return packed.matrix_of(blocks, scales.float(), zeros, attributes)


def _call(group: Sequence[_Linear], options: Options) -> Call | None:
    """One call for the group. None if the products are as well left as they are."""
    first, device = group[0], options.device
    widths = [linear.shape[0] for linear in group]
    by_onednn = device == CPU and onednn.has_type(first.dtype) and sum(widths) * first.shape[1] >= MIN_PACKED
    if not by_onednn and (len(group) == 1 or (device.type == "cpu" and first.dtype == torch.float16)):
        return None
    is_packed = by_onednn and not options.compile  # A compiled graph cannot take oneDNN's own tensors.

    def matrix() -> Tensor:
        parts = [linear.matrix().to(device, first.dtype) for linear in group]
        if is_packed:
            return onednn.packed_matrix(torch.cat(parts) if len(parts) > 1 else parts[0])
        return torch.cat(parts).contiguous()

    biases = [linear.bias for linear in group if linear.bias is not None]

    def bias() -> Tensor:
        return torch.cat([from_array(each).to(device, first.dtype) for each in biases])

    sources = [source for linear in group for source in linear.sources]
    weights = Weight(sources, ("matrix", first.dtype, *(linear.form for linear in group)), matrix)
    product = onednn.linear if by_onednn else functional.linear
    return replace(
        first.call,
        function=product if len(group) == 1 else partial(_joined, product, widths),
        traits=Traits(Kind.HEAVY),
        inputs=[first.call.inputs[0], weights, Weight(biases, ("bias", first.dtype), bias) if biases else None],
        outputs=[linear.call.outputs[0] for linear in group],
        operator="Linear",
        fused=True,
        takes_gelu=is_packed and len(group) == 1,
    )


def _joined(product: Callable[..., Tensor], widths: Sequence[int], *inputs: Tensor | None) -> tuple[Tensor, ...]:
    return product(*inputs).split_with_sizes(widths, -1)
