import pytest

from splice.testing import conform


@pytest.mark.parametrize("provider", ["numpy", "fused", "torch"])
def test_it_conforms(provider):
    report = conform(provider, timeout=60)
    assert report.passed, str(report)
