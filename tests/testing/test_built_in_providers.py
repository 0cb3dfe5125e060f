import os

import onnx
import pytest

from splice.testing import conform
from splice.testing.recipes import RECIPES


@pytest.mark.parametrize(
    ("provider", "options"), [("fused", {"guard_pages": True}), ("torch", {})], ids=["fused", "torch"]
)
def test_it_conforms(provider, options):
    """numpy is the kit's reference. The standard's cases and onnxruntime check it elsewhere.

    All of the kit takes minutes for each, so this samples it unless SPLICE_WHOLE_KIT is set.
    """
    sample = sorted({"Conv", "Gather", "MatMul", "Softmax", *sorted(RECIPES)[::6]})
    operators = None if os.environ.get("SPLICE_WHOLE_KIT") else sample
    report = conform(provider, options=options, timeout=60, operators=operators)
    assert report.passed, str(report)


@pytest.mark.skipif(not onnx.defs.has("DequantizePacked"), reason="the installed onnx lacks the operator")
def test_the_reference_decodes_strided_bytes():
    report = conform("numpy", operators=["DequantizePacked"])
    assert report.passed, str(report)
