"""Schemas of the operators that are not in the ONNX standard: onnxruntime's, and the core's own.

To add an operator, add a `ContribSchema` to its family's `SCHEMAS`. None of them enters onnx's global registry, where
it would change what onnx's checker and inference do for the rest of the program.
"""

from splice.operators.contrib import (
    activations,
    attention,
    blocks,
    classical,
    experimental,
    experts,
    frameworks,
    generation,
    gradients,
    hybrid,
    layers,
    norms,
    precursors,
    quantized,
    quantized_layers,
    sparse,
)
from splice.operators.contrib.schema import ContribSchema

__all__ = ["CONTRIB_SCHEMAS", "ContribSchema"]

_FAMILIES = (
    activations,
    attention,
    blocks,
    classical,
    experimental,
    experts,
    frameworks,
    generation,
    gradients,
    hybrid,
    layers,
    norms,
    precursors,
    quantized,
    quantized_layers,
    sparse,
)

CONTRIB_SCHEMAS: dict[tuple[str, str], ContribSchema] = {
    (schema.domain, schema.name): schema for family in _FAMILIES for schema in family.SCHEMAS
}
"""By domain and operator."""
