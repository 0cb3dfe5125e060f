"""Conversions between element types."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from splice_numpy.imports import late_onnx
from splice_numpy.table import Array, numpy_type, op, option_of


def convert(x: Array, dtype: np.dtype[Any], saturate: int = 1, round_mode: str = "up") -> Array:
    if x.dtype == dtype:
        return x
    if x.dtype.kind == "O":
        return convert(_parse(x, dtype), dtype, saturate, round_mode)
    if x.dtype.type.__module__ == "ml_dtypes":  # These convert reliably only to numpy's own types.
        x = x.astype(np.float32 if "float" in x.dtype.name else np.int8)
    if dtype.kind == "O":
        return _text(x)
    if dtype == ml_dtypes.float8_e8m0fnu:
        return _power_of_two(x.astype(np.float64), saturate, round_mode)
    if dtype.name.startswith("float8") and saturate:
        max_value = float(ml_dtypes.finfo(dtype).max)
        x = np.clip(x if x.dtype == np.float64 else x.astype(np.float32), -max_value, max_value)
    return np.asarray(x).astype(dtype)


def _parse(x: Array, dtype: np.dtype[Any]) -> Array:
    text = x.astype(str)
    if dtype.kind in "iu" and np.char.isdigit(np.char.lstrip(text, "+-")).all():  # Exactly, and not through floats.
        return text.astype(np.uint64 if dtype == np.uint64 else np.int64)
    return text.astype(np.float64)


def _text(x: Array) -> Array:
    """Numbers as strings. The standard leaves a float's digits open, so they are onnxruntime's: 1.0 is "1"."""
    if x.dtype.kind != "f":
        return (x.astype(np.uint8) if x.dtype == bool else x).astype(str).astype(object)
    words = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
    texts = [f"{number:.8g}" for number in x.ravel().tolist()]
    return np.array([words.get(text, text) for text in texts], object).reshape(x.shape)


def _power_of_two(x: Array, saturate: int, round_mode: str) -> Array:
    fraction, exponent = np.frexp(np.abs(x))  # The fraction is from 0.5 to 1.
    higher = option_of({"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}, round_mode, "round_mode")
    code = np.where(x == 0, -1, np.where(np.isinf(x), 255, exponent + 126 + higher))
    code = np.clip(code, 0, 254) if saturate else np.where((code < 0) | (code > 254), 255, code)
    return np.where(np.isnan(x), 255, code).astype(np.uint8).view(ml_dtypes.float8_e8m0fnu)


@op("Cast")
def cast(x: Array, *, to: int | str, saturate: int = 1, round_mode: str = "up") -> Array:
    element_type = late_onnx().TensorProto.DataType.Value(to) if isinstance(to, str) else to  # Opset 1 names the type.
    return convert(x, numpy_type(element_type), saturate, round_mode)


@op("CastLike")
def cast_like(x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return convert(x, like.dtype, saturate, round_mode)


@op("BitCast")
def bit_cast(x: Array, *, to: int) -> Array:
    if (dtype := numpy_type(to)).itemsize != x.dtype.itemsize or "O" in (dtype.kind, x.dtype.kind):
        raise ValueError(f"{x.dtype} and {dtype} differ in width")
    return x.view(dtype)
