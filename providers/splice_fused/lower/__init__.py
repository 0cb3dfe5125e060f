"""ONNX nodes to primitives."""

from importlib import import_module

from splice_fused.lower.builder import HALVES, computing_type
from splice_fused.lower.claims import claim, stages
from splice_fused.lower.graph import lower
from splice_fused.lower.recipe import Recipe, recipe

_FAMILIES = """
    activated attention deformable einsum elementwise features index linear movement precursors products qlinear
    quantize random recurrent resize rows sample selection sequences trees windows
"""
for _family in _FAMILIES.split():
    import_module(f"{__name__}.{_family}")

__all__ = ["HALVES", "Recipe", "claim", "computing_type", "lower", "recipe", "stages"]
