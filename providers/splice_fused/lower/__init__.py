"""ONNX nodes to primitives."""

from importlib import import_module

from splice_fused.lower.builder import HALVES
from splice_fused.lower.claims import claim, stages
from splice_fused.lower.graph import lower
from splice_fused.lower.recipe import Recipe, recipe

_FAMILIES = """
    activated attention blocks columns control deformable einsum elementwise features hybrid index linear movement
    precursors products qlinear quantize random recurrent resize rows sample selection sequences trees windows
"""
for _family in _FAMILIES.split():
    import_module(f"{__name__}.{_family}")

__all__ = ["HALVES", "Recipe", "claim", "lower", "recipe", "stages"]
