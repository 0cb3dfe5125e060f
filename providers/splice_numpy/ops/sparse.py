"""Products with a sparse matrix, which is never made dense."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from splice import Context, OrtSparseFormat, SparseTensor, reserve
from splice_numpy.table import MICROSOFT, Array, op

if TYPE_CHECKING:
    from onnx_ir import Node

_CHUNK = 1 << 18  # Products that are held at once: 1 MiB of float32.


def _product_type(node: Node, ctx: Context) -> list[tuple[Any, list[Any]]]:
    attributes, (sparse, dense) = ctx.attributes(node), node.inputs[:2]
    a, b = (each.shape if each and each.shape and len(each.shape) == 2 else (None, None) for each in (sparse, dense))
    shape = [a[1 if attributes["transA"] else 0], b[0 if attributes["transB"] else 1]]
    return [(dense and dense.dtype, shape)]


@op("SparseToDenseMatMul", domain=MICROSOFT, max_inputs=2, infer=_product_type)
def sparse_to_dense_matmul(a: SparseTensor, b: Array, *, alpha: float, transA: int, transB: int) -> Array:
    if not isinstance(a, SparseTensor):
        raise ValueError("its first input must be a sparse tensor, and is dense")
    values, shape = a.values(), a.dense_shape()
    if len(shape) != 2 or b.ndim != 2 or values.dtype != b.dtype:
        raise ValueError(f"it takes two matrices of one type, and gets {a} and {b.dtype}{list(b.shape)}")
    rows, columns = _coordinates(a)
    if transA:
        rows, columns, shape = columns, rows, shape[::-1]
    b = np.ascontiguousarray(b.T) if transB else b
    if shape[1] != len(b):
        raise ValueError(f"the sparse matrix has {shape[1]} columns, and the dense one {len(b)} rows")
    reserve(shape[0] * b.shape[1] * b.itemsize)
    y = np.zeros((shape[0], b.shape[1]), b.dtype)
    by_row, step = np.argsort(rows, kind="stable"), max(_CHUNK // max(b.shape[1], 1), 1)
    for start in range(0, len(values), step):
        chunk = by_row[start : start + step]
        targets, firsts = np.unique(rows[chunk], return_index=True)
        y[targets] += np.add.reduceat(values[chunk, None] * b[columns[chunk]], firsts, dtype=b.dtype)
    return y if alpha == 1 else (y * (int(alpha) if float(alpha).is_integer() else alpha)).astype(y.dtype)


def _coordinates(matrix: SparseTensor) -> tuple[Array, Array]:
    """The row and the column of each value. They are checked at each run, since the caller may change its arrays."""
    (height, width), count = matrix.dense_shape(), matrix.values().size
    if matrix.format == OrtSparseFormat.ORT_SPARSE_COO:
        indices = matrix.as_coo_view().indices()
        rows, columns = indices.T if indices.ndim == 2 else np.divmod(indices, max(width, 1))
    elif matrix.format == OrtSparseFormat.ORT_SPARSE_CSRC:
        columns, starts = matrix.as_csrc_view().inner(), matrix.as_csrc_view().outer()
        lengths = np.diff(starts)
        if starts.size and (starts[0] != 0 or starts[-1] != count or (starts[1:] < starts[:-1]).any()):
            raise ValueError(f"the sparse matrix's outer indices must rise from 0 to {count}")
        rows = np.repeat(np.arange(len(lengths)), lengths)
    else:
        raise ValueError("it takes the formats COO and CSR, and not blocks")
    outside = (rows < 0) | (rows >= height) | (columns < 0) | (columns >= width)
    if outside.any():
        first = outside.argmax()
        raise ValueError(f"the sparse {height} x {width} matrix has a value at ({rows[first]}, {columns[first]})")
    return rows, columns
