import pytest

from splice.testing import conform


@pytest.mark.parametrize(
    ("provider", "options"), [("fused", {"guard_pages": True}), ("torch", {})], ids=["fused", "torch"]
)
def test_it_conforms(provider, options):
    """numpy is the kit's reference. The standard's cases and onnxruntime check it elsewhere."""
    report = conform(provider, options=options, timeout=60)
    assert report.passed, str(report)
