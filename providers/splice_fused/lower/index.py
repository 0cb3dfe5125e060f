"""Operators that select, place or repeat elements by position."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

import splice
from splice import Unsupported
from splice_fused import primitives as p
from splice_fused.expr import Expr
from splice_fused.lower.builder import Builder, axis_of, require
from splice_fused.lower.rules import ANY, DOUBLE, NUMBERS, TEXT, rule
from splice_fused.primitives import Tensor
from splice_fused.sizes import Shape, Size, fixed, product, same, same_shape


@rule("Gather", ANY + TEXT, symbolic=True)
def gather(b: Builder, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis = axis_of(axis, len(x.shape))
    if indices.constant is None or indices.constant.size != 1 or indices.dtype not in ("int64", "int32"):
        return b.gather(x, indices, axis)
    index, dim = fixed(indices.constant.item()), x.shape[axis]
    require(-dim <= index < dim, f"index {index} is outside an axis of size {dim}")
    picked = b.slice(x, axis, index + dim if index < 0 else index, 1)
    return b.reshape(picked, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def position(b: Builder, indices: Tensor, size: Size) -> Expr:
    """The indices as int64, counted from the start of an axis of `size`. The kernel checks them as it runs."""
    require(indices.dtype in ("int64", "int32"), f"its indices must be int64 or int32, but are {indices.dtype}")
    return indices.load().cast("int64").apply("position", b.size(size))


def _rows(b: Builder, x: Tensor, indices: Tensor, batches: int = 0) -> tuple[Tensor, Tensor]:
    """x as a matrix with the indexed axes for rows, and each index as a row's number."""
    require(len(indices.shape) > batches >= 0, "its indices have too few axes")
    *lead, depth = indices.shape
    count = batches + fixed(depth)
    require(count <= len(x.shape) and x.shape[:batches] == tuple(lead[:batches]), "its indices do not match the data")
    flat = None
    if batches:
        numbers = b.count(product(lead[:batches])).payload
        flat = b.reshape(numbers, (*lead[:batches], *[1] * (len(lead) - batches))).load()
    for i, size in enumerate(x.shape[batches:count]):
        own = position(b, b.reshape(b.slice(indices, len(lead), i, 1), lead), size)
        flat = own if flat is None else flat * b.size(size) + own
    return b.reshape(x, (product(x.shape[:count]), product(x.shape[count:]))), b.map(flat or b.size(0), tuple(lead))


@rule("GatherND", ANY)
def gather_nd(b: Builder, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    rows, numbers = _rows(b, x, indices, batch_dims)
    return b.reshape(b.gather(rows, numbers), numbers.shape + x.shape[batch_dims + fixed(indices.shape[-1]) :])


_REDUCTIONS: dict[str, Any] = {"none": "none", "add": "sum", "mul": "product", "max": "max", "min": "min"}


def _reduces_numbers(node: ir.Node, ctx: splice.Context) -> str | None:
    reduction = ctx.attributes(node).get("reduction", "none")
    if reduction not in _REDUCTIONS or (reduction != "none" and node.outputs[0].dtype == ir.DataType.BOOL):
        return f"no kernel for the reduction {reduction!r} of this type"
    return None


def scatter_rows(b: Builder, rows: Tensor, numbers: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    """The matrix `rows`, with those that `numbers` lists replaced by the updates. The numbers are already checked."""
    count = product(numbers.shape)
    require(product(updates.shape) == count * rows.shape[1], "its updates do not match its indices")
    inputs = [rows, b.reshape(numbers, (count,)), b.reshape(updates, (count, rows.shape[1]))]
    return b.add(p.Scatter(inputs, Tensor(rows.shape, rows.dtype), _REDUCTIONS[reduction]))


@rule("ScatterND", ANY, check=_reduces_numbers)
def scatter_nd(b: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return b.reshape(scatter_rows(b, *_rows(b, x, indices), updates, reduction), x.shape)


def _elements(b: Builder, x: Tensor, indices: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """x as a matrix, and for the indices along `axis` the numbers of the rows that they mean.

    A row is one element, unless the indices were expanded over the last axes of x, as exporters do to mean whole rows.
    """
    rank, axis, flat = len(x.shape), axis_of(axis, len(x.shape)), None
    require(len(indices.shape) == rank, "its indices must have as many axes as the data")
    if isinstance(expand := b.producer(indices), p.Expand) and product(indices.shape) != 0:
        source = (1,) * (rank - len(expand.inputs[0].shape)) + expand.inputs[0].shape
        while rank > axis + 1 and same(source[rank - 1], 1) and indices.shape[rank - 1] == x.shape[rank - 1]:
            rank -= 1
        indices = b.expand(b.reshape(expand.inputs[0], source[:rank]), indices.shape[:rank])
    for i, (count, size) in enumerate(zip(indices.shape, x.shape, strict=False)):
        require(i == axis or count <= size or product(indices.shape) == 0, "its indices are larger than the data")
        own = position(b, indices, size) if i == axis else b.count(count, rank - 1 - i)
        flat = own if flat is None else flat * b.size(size) + own
    assert flat
    return b.reshape(x, (product(x.shape[:rank]), product(x.shape[rank:]))), b.map(flat, indices.shape)


@rule("GatherElements", ANY)
def gather_elements(b: Builder, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    along = axis_of(axis, len(x.shape))
    plain = indices.dtype in ("int64", "int32") and len(indices.shape) == len(x.shape) == along + 1
    if plain and same_shape(indices.shape[:along], x.shape[:along]):
        return b.add(p.Gather([x, indices], Tensor(indices.shape, x.dtype), along, batched=True))
    return b.reshape(b.gather(*_elements(b, x, indices, axis)), indices.shape)


@rule("Scatter", ANY)
@rule("ScatterElements", ANY, check=_reduces_numbers)
def scatter_elements(
    b: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none"
) -> Tensor:
    require(updates.shape == indices.shape, "its updates and indices differ in shape")
    return b.reshape(scatter_rows(b, *_elements(b, x, indices, axis), updates, reduction), x.shape)


def _border(b: Builder, x: Tensor, axis: int, mode: str, count: Size, first: bool) -> Tensor:
    """`count` elements of padding for the `first` or the last end of an axis, in a mode other than constant."""
    length = x.shape[axis]
    if mode == "edge" and length > 0:
        return b.expand(b.slice(x, axis, 0 if first else length - 1, 1), (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    if mode == "reflect" and count < length:
        return b.slice(x, axis, count if first else length - 2, count, -1)
    if mode == "wrap" and count <= length:
        return b.slice(x, axis, length - count if first else 0, count)
    raise Unsupported(f"no kernel for padding in the mode {mode!r} that is longer than its axis")


@rule("Pad", ANY, since=2, sizes=[1, 3], light=True)
def pad(
    b: Builder, x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None, *, mode: str
) -> Tensor:
    chosen = [axis_of(axis, len(x.shape)) for axis in (b.ints(axes) if axes else range(len(x.shape)))]
    widths = b.sizes(pads)
    if value and product(value.shape) == 0:
        value = None
    require(len(widths) == 2 * len(chosen) == 2 * len(set(chosen)), "it needs two pads for each axis")
    require(value is None or product(value.shape) == 1, "its value must be a single number")
    for axis, before, after in zip(chosen, widths, widths[len(chosen) :], strict=False):
        start, cut = (-before if before < 0 else 0), (-after if after < 0 else 0)
        if x.shape[axis] < start + cut:
            raise Unsupported("no kernel for pads that cut into the other end's padding")
        x = b.slice(x, axis, start, x.shape[axis] - start - cut)
        before, after = before + start, after + cut
        if mode == "constant":
            x = b.padded(x, axis, before, after, value)
        else:
            first = [_border(b, x, axis, mode, before, first=True)] if before != 0 else []
            last = [_border(b, x, axis, mode, after, first=False)] if after != 0 else []
            x = b.concat([*first, x, *last], axis)
    return x


def repeated(b: Builder, x: Tensor, times: list[Size], inner: bool) -> Tensor:
    """x repeated along each axis: element by element if `inner`, and else as a whole."""
    spread: list[Size] = []
    expanded: list[Size] = []
    for size, count in zip(x.shape, times, strict=True):
        spread += (size, 1) if inner else (1, size)
        expanded += (size, count) if inner else (count, size)
    copies = b.expand(b.reshape(x, spread), tuple(expanded))
    return b.reshape(copies, [size * count for size, count in zip(x.shape, times, strict=True)])


@rule("Tile", ANY, since=6, sizes=[1], light=True)
def tile(b: Builder, x: Tensor, repeats: Tensor) -> Tensor:
    times = b.sizes(repeats)
    require(len(times) == len(x.shape) and all(n >= 0 for n in times), f"{times} are no repeats for {list(x.shape)}")
    return repeated(b, x, times, inner=False)


@rule("Trilu", ANY)
def trilu(b: Builder, x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    require(len(x.shape) > 1, "its input is no matrix")
    diagonal, limit = b.count(x.shape[-1]) - b.count(x.shape[-2], 1), b.scalar(k) if k else b.size(0)
    cut = diagonal < limit if upper else limit < diagonal
    return b.map(cut.apply("not").where(x.load(), 0), x.shape)


@rule("DepthToSpace", ANY, light=True)
def depth_to_space(b: Builder, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require(
        len(x.shape) == 4 and blocksize > 0 and x.shape[1] % blocksize**2 == 0, "its blocks do not divide the channels"
    )
    require(mode in ("DCR", "CRD"), f"its mode must be DCR or CRD, but is {mode!r}")
    n, c, h, w = x.shape
    k = blocksize
    if mode == "DCR":
        dims: Shape = (k, k, c // k**2)
        order = (0, 3, 4, 1, 5, 2)
    else:
        dims = (c // k**2, k, k)
        order = (0, 1, 4, 2, 5, 3)
    return b.reshape(b.transpose(b.reshape(x, (n, *dims, h, w)), order), (n, c // k**2, h * k, w * k))


@rule("SpaceToDepth", ANY, light=True, neutral={"mode": "DCR"})
def space_to_depth(b: Builder, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    k = blocksize
    require(len(x.shape) == 4 and k > 0 and x.shape[2] % k == x.shape[3] % k == 0, "its blocks do not divide the image")
    n, c, h, w = x.shape
    blocks = b.transpose(b.reshape(x, (n, c, h // k, k, w // k, k)), (0, 3, 5, 1, 2, 4))
    return b.reshape(blocks, (n, c * k * k, h // k, w // k))


def _running(op_type: str, kind: Any, neutral: int) -> None:
    @rule(op_type, NUMBERS + DOUBLE, sizes=[1])
    def lower(b: Builder, x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
        require(product(axis.shape) == 1, "its axis must be a single number")
        along = axis_of(b.ints(axis)[0], len(x.shape))
        length = x.shape[along]
        if length == 0:
            return x
        x = b.slice(x, along, length - 1, length, -1) if reverse else x
        x = b.padded(b.slice(x, along, 0, length - 1), along, 1, 0, b.full(neutral, (), x.dtype)) if exclusive else x
        y = b.add(p.Running([x], Tensor(x.shape, x.dtype), along, kind))
        return b.slice(y, along, length - 1, length, -1) if reverse else y


_running("CumSum", "sum", 0)
_running("CumProd", "product", 1)
