"""The glue: operators that compute sizes or rearrange elements."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

import splice
from splice_fused import primitives as p
from splice_fused.lower.builder import Builder, axis_of, broadcast, constant, require
from splice_fused.lower.rules import ANY, TEXT, rule
from splice_fused.primitives import Tensor
from splice_fused.sizes import Size, ceil_div, larger, product, running_sums, same, smaller

_FAR = 2**31 - 1  # Exporters write "to the end" as this or more.


@rule("Identity", ANY + TEXT, symbolic=True, light=True)
def identity(b: Builder, x: Tensor) -> Tensor:
    return x


def _not_training(node: ir.Node, ctx: splice.Context) -> str | None:
    mode = [ctx.constant(value) for value in ctx.inputs(node)[2:] if value]
    return "no kernel for Dropout in training mode" if any(flag is None or flag.any() for flag in mode) else None


@rule("Dropout", since=7, light=True, check=_not_training)
def dropout(b: Builder, x: Tensor, *settings: Tensor | None, seed: int = 0) -> Tensor:
    return x


@rule("Shape", ANY, light=True)
def shape(b: Builder, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    dims = x.shape[start:end]
    return b.add(p.Sizes([], Tensor((len(dims),), "int64"), dims))


@rule("Size", ANY, light=True)
def size(b: Builder, x: Tensor) -> Tensor:
    return b.add(p.Sizes([], Tensor((), "int64"), [product(x.shape)]))


@rule("Reshape", ANY + TEXT, sizes=[1], symbolic=True, light=True)
def reshape(b: Builder, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    dims = b.sizes(shape)
    problem = f"a tensor of shape {list(x.shape)} cannot be reshaped to {dims}"
    for i, dim in enumerate(dims):
        if not allowzero and dim == 0:
            require(i < len(x.shape), problem)
            dims[i] = x.shape[i]
    if unknown := [i for i, dim in enumerate(dims) if dim < 0]:
        rest = product(dim for i, dim in enumerate(dims) if i != unknown[0])
        require(len(unknown) == 1 and dims[unknown[0]] == -1 and rest != 0, problem)
        dims[unknown[0]] = product(x.shape) // rest
    require(product(dims) == product(x.shape), problem)
    return b.reshape(x, dims)


@rule("Flatten", ANY + TEXT, symbolic=True, light=True)
def flatten(b: Builder, x: Tensor, *, axis: int) -> Tensor:
    axis = axis if axis == len(x.shape) else axis_of(axis, len(x.shape))
    return b.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@rule("Squeeze", ANY + TEXT, sizes=[1], symbolic=True, light=True)
def squeeze(b: Builder, x: Tensor, axes: Tensor | None = None) -> Tensor:
    chosen = {axis_of(axis, len(x.shape)) for axis in b.ints(axes)} if axes else set()
    require(all(x.shape[axis] == 1 for axis in chosen), f"axes {sorted(chosen)} of {list(x.shape)} are not all 1")
    if chosen:
        return b.reshape(x, [dim for i, dim in enumerate(x.shape) if i not in chosen])
    return b.reshape(x, [dim for dim in x.shape if dim != 1])


@rule("Unsqueeze", ANY + TEXT, sizes=[1], symbolic=True, light=True)
def unsqueeze(b: Builder, x: Tensor, axes: Tensor) -> Tensor:
    given = b.ints(axes)
    rank, dims = len(x.shape) + len(given), iter(x.shape)
    chosen = {axis_of(axis, rank) for axis in given}
    require(len(chosen) == len(given), f"the axes {given} repeat")
    return b.reshape(x, [1 if i in chosen else next(dims) for i in range(rank)])


@rule("Transpose", ANY, symbolic=True, light=True)
def transpose(b: Builder, x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    rank = len(x.shape)
    order = list(range(rank))[::-1] if perm is None else [axis_of(axis, rank) for axis in perm]
    require(sorted(order) == list(range(rank)), f"{perm} is no permutation of {rank} axes")
    return b.transpose(x, order)


def _shape_in(b: Builder, tensor: Tensor) -> list[Size]:
    """The shape that a tensor holds."""
    dims = b.sizes(tensor)
    require(all(dim >= 0 for dim in dims), f"the shape {dims} has a negative size")
    return dims


@rule("Expand", ANY, sizes=[1], symbolic=True, light=True)
def expand(b: Builder, x: Tensor, shape: Tensor) -> Tensor:
    return b.expand(x, broadcast(x.shape, _shape_in(b, shape)))


@rule("ConstantOfShape", ["int64"], double=True, sizes=[0], symbolic=True, light=True)
def constant_of_shape(b: Builder, shape: Tensor, *, value: NDArray[Any] | None = None) -> Tensor:
    require(value is None or value.size == 1, "its value must be one element")
    element = np.zeros((), np.float32) if value is None else value.reshape(())
    return b.expand(constant(element), tuple(_shape_in(b, shape)))


def _whole_numbers(node: ir.Node, ctx: splice.Context) -> str | None:
    for value in filter(None, node.inputs):
        array, producer = ctx.constant(value), value.producer()
        source = producer.inputs[0] if array is None and producer and producer.op_type == "Cast" else value
        from_integers = source and source.dtype and source.dtype.is_integer()
        integral = from_integers or (array is not None and not (array % 1).any())
        if not integral or value.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
            return "Range has a kernel only for whole numbers"
    return None


@rule("Range", ["int64", "int32", "float32"], sizes=[0, 1, 2], light=True, check=_whole_numbers)
def range_(b: Builder, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    values = [b.sizes(each) for each in (start, limit, delta)]
    require(all(len(each) == 1 for each in values), "its inputs must be single numbers")
    (first,), (end,), (step,) = values
    require(step != 0, "its step is 0")
    count = -((first - end) // step)
    return b.add(p.Count([], Tensor((count if count >= 0 else 0,), start.dtype), first, step))


@rule("Concat", ANY + TEXT, symbolic=True, light=True)
def concat(b: Builder, *inputs: Tensor, axis: int = 1) -> Tensor:
    return b.concat(inputs, axis_of(axis, len(inputs[0].shape)))


def _slice(b: Builder, x: Tensor, ranges: dict[int, tuple[Size, int, Size]]) -> Tensor:
    """A Slice of x. `ranges` has a start, a step and a count for some of the axes, and the others stay whole."""
    every = [ranges.get(axis, (0, 1, dim)) for axis, dim in enumerate(x.shape)]
    output = Tensor(tuple(count for _, _, count in every), x.dtype)
    return b.add(p.Slice([x], output, [start for start, _, _ in every], [step for _, step, _ in every]))


@rule("Slice", ANY + TEXT, sizes=[1, 2, 3, 4], symbolic=True, light=True)
def slice_(
    b: Builder, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    firsts, lasts = b.sizes(starts), b.sizes(ends)
    chosen = [axis_of(axis, len(x.shape)) for axis in (b.ints(axes) if axes else range(len(firsts)))]
    strides = b.ints(steps) if steps else [1] * len(firsts)
    require(len(firsts) == len(lasts) == len(chosen) == len(set(chosen)) == len(strides), "its lists do not match")
    require(all(strides), "a step is 0")
    ranges: dict[int, tuple[Size, int, Size]] = {}
    for axis, start, end, step in zip(chosen, firsts, lasts, strides, strict=True):
        dim = x.shape[axis]
        if step < 0:
            start, end = _clamped(start, dim, 0, dim - 1), _clamped(end, dim, -1, dim - 1)
            span = start - end
        else:
            start, end = _clamped(start, dim, 0, dim), _clamped(end, dim, 0, dim)
            span = end - start
        count = ceil_div(span, abs(step)) if span > 0 else 0
        if abs(step) >= _FAR and count <= 1:  # It is never taken, and would overflow a stride.
            step = 1
        ranges[axis] = start, step, count
    return _slice(b, x, ranges)


def _clamped(index: Size, dim: Size, low: Size, high: Size) -> Size:
    """The index counted from the start of an axis of size `dim`, and kept from `low` to `high`.

    Comparisons keep the result a plain polynomial. Only a constant against an open size is left to run time, since that
    answer changes within the ordinary range of sizes.
    """
    if isinstance(index, int) and not isinstance(dim, int) and 1 < abs(index) < _FAR:
        return smaller(larger(index + dim if index < 0 else index, low), high)
    index = index + dim if index < 0 else index
    index = low if index < low else index
    return high if index > high else index


@rule("Split", ANY, since=2, sizes=[1], outputs=None, symbolic=True, light=True)
def split(b: Builder, x: Tensor, split: Tensor | None = None, *, axis: int, num_outputs: int) -> list[Tensor]:
    axis = axis_of(axis, len(x.shape))
    length, counts = x.shape[axis], b.sizes(split) if split else []
    if not counts:
        require(num_outputs > 0, "num_outputs must be positive")
        chunk = ceil_div(length, num_outputs)
        even = same(chunk * num_outputs, length)
        counts = [chunk if even else larger(smaller(chunk, length - i * chunk), 0) for i in range(num_outputs)]
    *starts, end = running_sums(counts)
    parts = [_slice(b, x, {axis: (start, 1, count)}) for start, count in zip(starts, counts, strict=True)]
    require(
        len(counts) == num_outputs and end == length and all(count >= 0 for count in counts),
        f"the sizes {counts} do not split {length} into {num_outputs} parts",
    )
    return parts
