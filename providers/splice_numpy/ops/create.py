"""Operators that make tensors from attributes and sizes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from splice_numpy.table import Array, numpy_type, op


@op("Constant")
def constant(**attributes: Any) -> Array:
    ((name, value),) = attributes.items()
    dtype = {"float": np.float32, "int": np.int64, "string": object}.get(name.removeprefix("value_").rstrip("s"))
    return np.asarray(value, dtype)


@op("ConstantOfShape")
def constant_of_shape(shape: Array, *, value: Array | None = None) -> Array:
    value = np.zeros((), np.float32) if value is None else value.reshape(())
    return np.full(tuple(shape.flat), value, value.dtype)


@op("Range", widen=True)
def range_(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    first, end, step = start.item(), limit.item(), delta.item()
    if step == 0:
        raise ValueError("the step is 0")
    count = -((first - end) // step) if isinstance(step, int) else math.ceil((limit - start).item() / step)
    return start.reshape(()) + np.arange(max(count, 0)).astype(start.dtype) * delta.reshape(())


@op("EyeLike")
def eye_like(x: Array, *, k: int, dtype: int = 0) -> Array:
    rows, columns = x.shape
    return np.eye(rows, columns, k, numpy_type(dtype) if dtype else x.dtype)
