"""The table of operators, and what each asks of a node."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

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
ANY = (*NUMBERS, "bool")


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


def _only_known_types(node: Node, ctx: splice.Context) -> str | None:
    inputs = ctx.inputs(node)
    for value in filter(None, (*inputs, node.outputs[0])):
        if not isinstance(value.type, TensorType) or not value.dtype:
            return f"{value.name!r} is not known to be a tensor of a given type"
        if type_name(value.dtype) not in ANY:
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
table = splice.OpTable("fused", check=_only_known_types, reasons=_REASONS, supplied=["b"])

# The switches of com.microsoft operators that have no kernel, each with the value that turns it off.
_SWITCHED_OFF: dict[str, dict[str, Any]] = {
    "Attention": {"do_rotary": 0, "past_present_share_buffer": 0, "rotary_embedding_dim": 0},
    "FusedMatMul": {"transBatchA": 0, "transBatchB": 0},
    "GroupQueryAttention": {
        "causal": 1, "kv_cache_bit_width": 0, "qk_output": 0, "sliding_window_cache": 0, "smooth_softmax": {-1, 0}
    },
    "MatMulNBits": {"weight_prepacked": 0},
}  # fmt: skip


def rule(
    op_type: str,
    dtypes: Collection[str] = FLOAT,
    *,
    sizes: Collection[int] = (),
    outputs: int | None = 1,
    symbolic: bool = False,
    light: bool = False,
    pure: bool = True,
    **options: Any,
) -> Callable[[Function], Function]:
    """`splice.OpTable.op`, with the fields of `Traits`. A function takes the Builder `b` before the inputs.

    dtypes: the types of the first input. float32 includes the 16-bit floats, which are computed in it.
    outputs: how many outputs the function computes, or None for all.
    """
    if options.get("domain") == MICROSOFT:
        options.setdefault("neutral", _SWITCHED_OFF.get(op_type))
    types: Collection[Any] = [*dtypes, *HALVES] if "float32" in dtypes else dtypes
    return table.op(op_type, types=types, max_outputs=outputs, traits=Traits(sizes, symbolic, light, pure), **options)


def at_most(inputs: int) -> Check:
    """The table's `max_inputs`, as a `check`."""
    return lambda node, ctx: f"no kernel for more than {inputs} inputs" if len(ctx.inputs(node)) > inputs else None


def unless_set(**neutral: Any) -> Check:
    """The table's `neutral`, as a `check`."""

    def check(node: Node, ctx: splice.Context) -> str | None:
        changed = [name for name, value in neutral.items() if ctx.attributes(node).get(name, value) != value]
        return (
            f"no kernel for {node.op_type} with another {changed[0]} than {neutral[changed[0]]!r}" if changed else None
        )

    return check
