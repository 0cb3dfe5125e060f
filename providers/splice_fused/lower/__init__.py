"""ONNX nodes to primitives."""

from importlib import import_module

from splice_fused.lower.builder import HALVES
from splice_fused.lower.claims import claim
from splice_fused.lower.graph import Recipe, lower, recipe

_FAMILIES = """
    activated attention einsum elementwise index ml movement products qlinear quantize random recurrent resize rows
    windows
"""
for _family in _FAMILIES.split():
    import_module(f"{__name__}.{_family}")

__all__ = ["HALVES", "Recipe", "claim", "lower", "recipe"]
