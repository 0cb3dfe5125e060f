"""The element types that torch computes with."""

from __future__ import annotations

import ml_dtypes
import numpy as np
import torch
from onnx_ir import DataType, Value

from splice.errors import Unsupported

TORCH_TYPES = {
    DataType.FLOAT: torch.float32,
    DataType.DOUBLE: torch.float64,
    DataType.FLOAT16: torch.float16,
    DataType.BFLOAT16: torch.bfloat16,
    DataType.BOOL: torch.bool,
    DataType.UINT8: torch.uint8,
    DataType.INT8: torch.int8,
    DataType.INT16: torch.int16,
    DataType.INT32: torch.int32,
    DataType.INT64: torch.int64,
}
FLOAT_TYPES = (DataType.FLOAT, DataType.DOUBLE, DataType.FLOAT16, DataType.BFLOAT16)
HALVES = (torch.float16, torch.bfloat16)
NARROW_FLOATS = (torch.float32, *HALVES)
NIBBLES = (DataType.INT4, DataType.UINT4)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
NUMPY_TYPES = frozenset(kind.numpy() for kind in TORCH_TYPES)


def torch_type(number: int) -> torch.dtype:
    if number not in TORCH_TYPES:
        raise Unsupported(f"torch does not compute with ONNX's type {number}")
    return TORCH_TYPES[DataType(number)]


def declared_type(value: Value) -> torch.dtype | None:
    return TORCH_TYPES.get(value.dtype) if value.dtype else None


def lowest(dtype: torch.dtype) -> float:
    if dtype == torch.bool:
        return False
    return -torch.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> float:
    if dtype == torch.bool:
        return True
    return torch.inf if dtype.is_floating_point else torch.iinfo(dtype).max
