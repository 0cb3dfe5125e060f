"""The operators that converters write for scikit-learn's models."""

from __future__ import annotations

import onnx_ir as ir

from splice.operators.contrib.schema import INT, STRING, STRINGS, ContribSchema

SCHEMAS = [
    ContribSchema(
        "CDist",
        "The distance of each row of A from each row of B: euclidean, or its square.",
        inputs="A: T, B: T",
        outputs="C: T",
        types={"T": "float double"},
        attributes={"metric": "sqeuclidean"},
    ),
    ContribSchema(
        "Inverse",
        "The inverse of each matrix in the last two axes.",
        inputs="X: T",
        outputs="Y: T",
        types={"T": "float16 float double"},
    ),
    ContribSchema(
        "MurmurHash3",
        "The 32-bit MurmurHash3 of each element's bytes; unsigned if `positive`.",
        inputs="X: T1",
        outputs="Y: T2",
        types={"T1": "uint32 int32 uint64 int64 float double string", "T2": "uint32 int32"},
        attributes={"positive": 1, "seed": 0},
        output_type=lambda node: ir.DataType.UINT32 if node.attributes.get_int("positive", 1) else ir.DataType.INT32,
    ),
    ContribSchema(
        "Tokenizer",
        "Each string's tokens along a new last axis: the matches of `tokenexp`, or what `separators` leave.",
        inputs="X: T",
        outputs="Y: T",
        types={"T": "string"},
        attributes={"mark": INT, "mincharnum": INT, "pad_value": STRING, "separators": STRINGS, "tokenexp": STRING},
        required=["mark", "pad_value"],
        positive=["mincharnum"],
    ),
]
