"""This provider's late imports."""

from types import ModuleType

import splice

importing = splice.ForkSafeLock(delays_forks=True)  # A child would wait for ever for an import under way.


def late_onnx() -> ModuleType:
    """onnx, which a stored plan seldom needs."""
    with importing:
        import onnx
    return onnx
