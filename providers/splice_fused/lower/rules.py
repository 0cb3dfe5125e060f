"""The table of operators, and what each asks of a node."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from numpy.typing import NDArray
from onnx_ir import Node, TensorType

import splice
from splice_fused.lower.builder import HALVES, type_name

Function = TypeVar("Function", bound=Callable[..., Any])
Check = Callable[[Node, splice.Context], str | None]

MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"

FLOAT = ("float32",)
BYTES = ("int8", "uint8")
INTEGERS = ("int64", "int32", *BYTES)
NUMBERS = FLOAT + INTEGERS
DOUBLE = ("float64",)
NIBBLES = ("int4", "uint4")
REALS = FLOAT + DOUBLE
ANY = (*NUMBERS, *DOUBLE, "bool")
TEXT = ("object",)
"""Strings. Native code has an int64 in the place of each: see `Recipe.words`."""

Finish = Callable[[Mapping[str, Any]], Callable[[NDArray[Any]], Any]]


@dataclass(frozen=True)
class Traits:
    """What claiming and lowering need to know of an operator."""

    sizes: Collection[int]
    """The inputs whose values set the output's shape, and so must be known before the partition runs."""
    symbolic: bool
    """Whether it can be evaluated on sizes."""
    light: bool
    """Whether it is too cheap to be worth a partition."""
    pure: bool
    """Whether equal inputs give equal outputs."""
    text: bool
    """Whether it may read or write strings."""
    double: bool
    """Whether it may read or write float64."""
    nibbles: bool
    """Whether it may read constants of four bits."""
    finish: Finish | None
    """From the attributes to the function that makes the result of what native code gives, if that takes Python."""


def branches(node: Node, ctx: splice.Context) -> dict[str, splice.Branch]:
    """An If's branches, by attribute. Other nodes have none."""
    names = ("then_branch", "else_branch") if (node.domain, node.op_type) == ("", "If") else ()
    return {name: ctx.branch(node, name) for name in names}


def _only_known_types(node: Node, ctx: splice.Context) -> str | None:
    inputs, traits = ctx.inputs(node), table.find(node, ctx).traits
    for value in filter(None, inputs if traits.finish else (*inputs, node.outputs[0])):
        if not isinstance(value.type, TensorType) or not value.dtype:
            return f"{value.name!r} is not known to be a tensor of a given type"
        name = type_name(value.dtype)
        rare = {"string": traits.text, "float64": traits.double} | dict.fromkeys(NIBBLES, traits.nibbles)
        if not rare.get(name, name in ANY):
            return f"no {type_name(value.dtype)} kernel for {node.op_type}"
    if not inputs or inputs[0] is None:
        return _REASONS["inputs"].format(op_type=node.op_type, count=len(inputs))
    return None


_REASONS = {
    "operator": "no kernel for {operator}",
    "version": "no kernel for {op_type} before opset {since}",
    "types": "no {type} kernel for {op_type}",
    "max_outputs": "output {next} of {op_type} has no kernel",
    "attribute": "no kernel for the attribute {name!r} of {op_type}",
    "inputs": "no kernel for {op_type} with these {count} inputs",
    "max_inputs": "no kernel for more than {limit} inputs",
    "neutral": "no kernel for {op_type} with another {name} than {value!r}",
}
table = splice.OpTable("fused", check=_only_known_types, reasons=_REASONS, supplied=["b", "reads_text"])


def rule(
    op_type: str,
    dtypes: Collection[str] = FLOAT,
    *,
    sizes: Collection[int] = (),
    outputs: int | None = 1,
    symbolic: bool = False,
    light: bool = False,
    pure: bool = True,
    text: bool = False,
    double: bool = False,
    finish: Finish | None = None,
    **options: Any,
) -> Callable[[Function], Function]:
    """`splice.OpTable.op`, with the fields of `Traits`. A function takes the Builder `b` before the inputs.

    If it names the keyword `reads_text`, it is told whether its first input holds strings.

    dtypes: the types of the first input. float32 includes the 16-bit floats, which are computed in it.
    outputs: how many outputs the function computes, or None for all.
    """
    types: Collection[Any] = [*dtypes, *HALVES] if "float32" in dtypes else dtypes
    rare = text or TEXT[0] in dtypes, double or DOUBLE[0] in dtypes, NIBBLES[0] in dtypes
    traits = Traits(sizes, symbolic, light, pure, *rare, finish)
    return table.op(op_type, types=types, max_outputs=outputs, traits=traits, **options)
