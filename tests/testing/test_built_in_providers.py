import os

import onnx
import pytest

from splice.testing import conform
from splice.testing.recipes import RECIPES

SAMPLE = sorted({"Conv", "Gather", "MatMul", "Softmax", *sorted(RECIPES)[::6]})
FUSED_LACKS = """
    Acosh Asinh Atanh BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cosh Log1p Mod
    ReduceLogSum ReduceLogSumExp ReduceProd Sign Sinh Tan
"""


@pytest.mark.parametrize(
    ("provider", "options", "lacking"),
    [("fused", {"guard_pages": True}, FUSED_LACKS.split()), ("torch", {}, [])],
    ids=["fused", "torch"],
)
def test_it_conforms(provider, options, lacking):
    """The kit finds no fault. Its reference is numpy, which the standard's cases and onnxruntime check elsewhere.

    All of the kit takes minutes for each, so this samples it unless SPLICE_WHOLE_KIT is set.
    """
    operators = None if os.environ.get("SPLICE_WHOLE_KIT") else SAMPLE
    report = conform(provider, options=options, timeout=60, operators=operators)
    assert report.passed, str(report)
    rows = report.to_dict()["operators"]  # To the kit, declining every case of an operator is no failure.
    assert [name for name in SAMPLE if name not in lacking and not rows[name]["passed"]] == []


@pytest.mark.skipif(not onnx.defs.has("DequantizePacked"), reason="the installed onnx lacks the operator")
def test_the_reference_decodes_strided_bytes():
    report = conform("numpy", operators=["DequantizePacked"])
    assert report.passed, str(report)
