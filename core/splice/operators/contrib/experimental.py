"""Operators that early versions of the standard had as experiments. Old converters wrote them in its domain."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from splice.operators.contrib.schema import FLOAT, FLOATS, INTS, ContribSchema

_FLOAT_TYPES = "float16 float double"
_ALL_TYPES = f"{_FLOAT_TYPES} uint8 uint16 uint32 uint64 int8 int16 int32 int64 string bool complex64 complex128"


def _unary(name: str, doc: str, attributes: Mapping[str, Any], x: str = "input", y: str = "output") -> ContribSchema:
    return ContribSchema(
        name, doc, domain="", inputs=f"{x}: T", outputs=f"{y}: T", types={"T": _FLOAT_TYPES}, attributes=attributes
    )


SCHEMAS = [
    _unary("Affine", "alpha * X + beta.", {"alpha": 1.0, "beta": 0.0}, "X", "Y"),
    _unary("ParametricSoftplus", "alpha * Softplus(beta * X).", {"alpha": FLOAT, "beta": FLOAT}, "X", "Y"),
    _unary("Scale", "scale * input.", {"scale": 1.0}),
    _unary("ScaledTanh", "alpha * Tanh(beta * input).", {"alpha": FLOAT, "beta": FLOAT}),
    _unary("ImageScaler", "scale * input + bias, with a bias for each channel.", {"scale": 1.0, "bias": FLOATS}),
    ContribSchema(
        "Crop",
        "Images without their `border`: left, top, right, bottom. `scale` gives the height and width instead.",
        domain="",
        inputs="input: T",
        outputs="output: T",
        types={"T": _FLOAT_TYPES},
        attributes={"border": INTS, "scale": INTS},
        required=["border"],
    ),
    ContribSchema(
        "DynamicSlice",
        "Slice, from before its bounds were inputs.",
        domain="",
        inputs="data: T, starts: Tind, ends: Tind, axes?: Tind",
        outputs="output: T",
        types={"T": _ALL_TYPES, "Tind": "int32 int64"},
    ),
]
