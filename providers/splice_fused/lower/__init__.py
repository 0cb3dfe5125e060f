"""ONNX nodes to primitives."""

from importlib import import_module

from splice_fused.lower.builder import HALVES
from splice_fused.lower.claims import claim
from splice_fused.lower.graph import Recipe, lower, recipe

for _family in "attention elementwise index ml movement products quantize random recurrent resize rows windows".split():  # noqa: SIM905
    import_module(f"{__name__}.{_family}")

__all__ = ["HALVES", "Recipe", "claim", "lower", "recipe"]
