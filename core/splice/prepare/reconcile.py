"""Weigh the types and shapes that a model declares against those that inference finds."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from splice.operators.schemas import is_standard
from splice.system.wording import shape_text


class Declared(NamedTuple):
    """What the model says of one value."""

    type: ir.TypeProtocol | None
    shape: ir.Shape | None


def set_aside(node: ir.Node, resized: bool) -> list[Declared]:
    """Take the declarations off the node's outputs, so that inference starts from nothing."""
    declared = [Declared(value.type, None if resized else value.shape) for value in node.outputs]
    for value in node.outputs:
        value.type = value.shape = None
    return declared


def reconcile(node: ir.Node, declarations: list[Declared]) -> Iterator[str]:
    """Bring the declarations back where inference knows nothing, and give a warning for each disagreement.

    What a model declares is often stale. Inference errs too, so a size on which the two disagree is left open.
    """
    for value, declared in zip(node.outputs, declarations, strict=True):
        if value.type is None:
            value.type = declared.type
        elif declared.type is not None and declared.type.dtype != value.dtype:
            yield f"{value.name!r} is declared as {declared.type.dtype}, but is {value.dtype}."
        if declared.shape is None:
            continue
        if value.shape is None:
            if not is_standard(node):  # Of other operators, the model may know best.
                value.shape = declared.shape
        elif _disagree(declared.shape, value.shape):
            said, found = shape_text(declared.shape), shape_text(value.shape)
            value.shape = _common(declared.shape, value.shape)
            yield f"{value.name!r} is declared as {said}, but inference finds {found}."


def _disagree(declared: ir.Shape, inferred: ir.Shape) -> bool:
    if len(declared) != len(inferred):
        return True
    sizes = [(a, b) for a, b in zip(declared, inferred, strict=True) if isinstance(a, int) and isinstance(b, int)]
    return any(a >= 0 and a != b for a, b in sizes)


def _common(declared: ir.Shape, inferred: ir.Shape) -> ir.Shape | None:
    if len(declared) != len(inferred):
        return None
    return ir.Shape([a if a == b else None for a, b in zip(declared, inferred, strict=True)])
