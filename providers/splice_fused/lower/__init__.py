"""ONNX nodes to primitives."""

from splice_fused.lower import elementwise, layers, movement
from splice_fused.lower.claims import claim
from splice_fused.lower.graph import Recipe, lower, recipe

__all__ = ["Recipe", "claim", "elementwise", "layers", "lower", "movement", "recipe"]
