"""The operators that take a sparse tensor."""

from __future__ import annotations

from splice.operators.contrib.schema import ContribSchema

_NUMBERS = "float double int32 int64 uint32 uint64"

SCHEMAS = [
    ContribSchema(
        "SparseToDenseMatMul",
        "alpha times the product of the sparse matrix A and the dense matrix B, either of which may be transposed.",
        inputs="A: T, B: T1",
        outputs="Y: T1",
        types={"T": " ".join(f"sparse_tensor({name})" for name in _NUMBERS.split()), "T1": _NUMBERS},
        attributes={"alpha": 1.0, "transA": 0, "transB": 0},
    ),
]
