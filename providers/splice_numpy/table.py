"""How an operator is registered."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import splice
from splice.errors import InvalidArgument

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

table = splice.OpTable("numpy")
BLAS_OPERATORS: set[str] = set()

_HALVES = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))


def op(
    op_type: str, *, domain: str = "", since: int = 1, widen: bool = False, blas: bool = False
) -> Callable[[Function], Function]:
    """`widen`: compute 16-bit floats in float32, and round once at the end. `blas`: it multiplies matrices."""

    def register(function: Function) -> Function:
        compute = _widened(function) if widen else function

        @wraps(function)
        def checked(*inputs: Any, **attributes: Any) -> Any:
            try:
                return compute(*inputs, **attributes)
            except (ValueError, IndexError) as error:  # How numpy says that sizes or indices do not fit.
                if isinstance(error, InvalidArgument):
                    raise
                shapes = ", ".join(str(list(x.shape)) for x in inputs if isinstance(x, np.ndarray))
                raise InvalidArgument(
                    f"{str(error).strip()} (its inputs have shapes {shapes}). Check the feeds' shapes and values."
                ) from error

        table.op(op_type, domain=domain, since=since)(checked)
        if blas:
            BLAS_OPERATORS.add(op_type)
        return function

    return register


def _widened(function: Callable[..., Any]) -> Callable[..., Any]:
    def compute(*inputs: Any, **attributes: Any) -> Any:
        dtype = inputs[0].dtype
        if dtype not in _HALVES:
            return function(*inputs, **attributes)
        result = function(
            *(x if x is None or x.dtype not in _HALVES else x.astype(np.float32) for x in inputs), **attributes
        )
        first, *rest = result if isinstance(result, tuple) else (result,)
        return first.astype(dtype), *(x.astype(dtype) if x.dtype == np.float32 else x for x in rest)

    return compute


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for {rank} dimensions")
    return int(axis) % rank
