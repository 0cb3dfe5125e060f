"""Generate text with a decoder from onnxruntime-genai's builder or from Optimum. docs/generation.md is the manual."""

from splice.generate.generator import Generator

__all__ = ["Generator"]
