"""Functions of TensorFlow, torch and Whisper that the standard lacks, and that their exporters write as one node."""

from __future__ import annotations

import onnx_ir as ir

from splice.operators.contrib.precursors import ALL_TYPES
from splice.operators.contrib.schema import INT, ContribSchema

SCHEMAS = [
    ContribSchema(
        "CropAndResize",
        "Boxes of images, resampled to `crop_size`. A box is top, left, bottom and right, as fractions of its image.",
        inputs="X: T1, rois: T1, batch_indices: T2, crop_size: T2",
        outputs="Y: T1",
        types={"T1": "float16 float double", "T2": "int32"},
        attributes={"extrapolation_value": 0.0, "mode": "bilinear"},
    ),
    ContribSchema(
        "DynamicTimeWarping",
        "The rows and the columns of the cheapest path through a matrix of costs, from its first element to its last.",
        inputs="input: F",
        outputs="output: I",
        types={"F": "float", "I": "int32"},
        output_type=lambda _: ir.DataType.INT32,
    ),
    ContribSchema(
        "UnfoldTensor",
        "The windows of `size` elements along the axis `dim`, `step` apart. A new last axis runs within each.",
        inputs="input: T",
        outputs="output: T",
        types={"T": f"{ALL_TYPES} bfloat16"},
        attributes={"dim": -1, "size": INT, "step": 1},
        positive=["size"],
    ),
]
