"""Operators that onnxruntime had before the standard did. tf2onnx and onnxruntime's hooks for torch write them."""

from __future__ import annotations

from splice.operators.contrib.schema import INTS, ContribSchema, input_type

_FLOAT_TYPES = "float16 float double"
_INTEGER_TYPES = "uint8 uint16 uint32 uint64 int8 int16 int32 int64"
ALL_TYPES = f"{_FLOAT_TYPES} {_INTEGER_TYPES} string bool complex64 complex128"

SCHEMAS = [
    ContribSchema(
        "ConvTransposeWithDynamicPads",
        "ConvTranspose, with its pads as an input.",
        inputs="X: T, W: T, Pads?: int64, B?: T",
        outputs="Y: T",
        types={"T": _FLOAT_TYPES},
        attributes={
            "auto_pad": "NOTSET",
            "group": 1,
            **dict.fromkeys(["dilations", "kernel_shape", "output_padding", "strides"], INTS),
        },
    ),
    ContribSchema(
        "ExpandDims", "Unsqueeze, at one axis.", inputs="X: T, axis: int32", outputs="Y: T", types={"T": ALL_TYPES}
    ),
    ContribSchema(
        "GatherND",
        "GatherND, without batch axes.",
        inputs="data: T, indices: Tind",
        outputs="output: T",
        types={"T": ALL_TYPES, "Tind": "int32 int64"},
    ),
    ContribSchema(
        "GridSample",
        "GridSample, as in opset 16.",
        inputs="X: T1, Grid: T1",
        outputs="Y: T2",
        types={"T1": ALL_TYPES, "T2": _FLOAT_TYPES},
        attributes={"align_corners": 0, "mode": "bilinear", "padding_mode": "zeros"},
        output_type=lambda node: input_type(node, 0),
    ),
    ContribSchema(
        "Pad",
        "Pad, as in opset 11.",
        inputs="data: T, pads: int64, value?: T",
        outputs="output: T",
        types={"T": _FLOAT_TYPES},
        attributes={"mode": "constant"},
    ),
    ContribSchema(
        "Range",
        "Range, with a step of 1 unless one is given.",
        inputs="start: T, limit: T, delta?: T",
        outputs="Y: T",
        types={"T": "float double int16 int32 int64"},
    ),
    ContribSchema(
        "Trilu",
        "Trilu, as in opset 14.",
        inputs="X: T, k?: int64",
        outputs="Y: T",
        types={"T": f"{_FLOAT_TYPES} bfloat16 {_INTEGER_TYPES} bool"},
        attributes={"upper": 1},
    ),
    ContribSchema(
        "Unique",
        "A vector's distinct elements in order of appearance, where each element is among them, and their counts.",
        inputs="x: T",
        outputs="y: T, idx: int64, counts: int64",
        types={"T": ALL_TYPES},
    ),
]
