"""The table of operators, and what each asks of a node."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

from onnx_ir import Node

import splice

Function = TypeVar("Function", bound=Callable[..., Any])
Check = Callable[[Node, splice.Context], str | None]

MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"

FLOAT = ("float32",)
BYTES = ("int8", "uint8")
INTEGERS = ("int64", "int32", *BYTES)
NUMBERS = FLOAT + INTEGERS
ANY = (*NUMBERS, "bool")


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    """Takes a Builder, the inputs, and by keyword the attributes that it names."""
    keywords: Collection[str] | None
    required: Collection[str]
    arity: tuple[int, float]
    """These two matter for operators that have no schema to be checked against."""
    since: int
    dtypes: Collection[str]
    """Of the first input."""
    sizes: Collection[int]
    """The inputs whose values set the output's shape, and so must be known before the partition runs."""
    constants: Collection[int]
    outputs: int | None
    symbolic: bool
    """Whether it can be evaluated on sizes."""
    light: bool
    """Whether it is too cheap to be worth a partition."""
    pure: bool
    """Whether equal inputs give equal outputs."""
    check: Check | None


RULES: dict[tuple[str, str], Rule] = {}


def rule(
    op_type: str,
    dtypes: Collection[str] = FLOAT,
    *,
    domain: str = "",
    since: int = 1,
    sizes: Collection[int] = (),
    constants: Collection[int] = (),
    outputs: int | None = 1,
    symbolic: bool = False,
    light: bool = False,
    pure: bool = True,
    check: Check | None = None,
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters.values()
        named = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY or domain != MICROSOFT}
        keywords = None if any(p.kind is p.VAR_KEYWORD for p in parameters) else named
        needed = [p for p in parameters if p.default is p.empty and p.name not in ("b", "num_outputs")] * (
            domain == MICROSOFT
        )
        required = [p.name for p in needed if p.kind is p.KEYWORD_ONLY]
        open_ended = domain != MICROSOFT or any(p.kind is p.VAR_POSITIONAL for p in parameters)
        most = math.inf if open_ended else sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters) - 1
        arity = max(sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in needed), 1), most
        RULES[domain, op_type] = Rule(
            function, keywords, required, arity, since, dtypes, sizes, constants, outputs, symbolic, light, pure, check
        )
        return function

    return register


def at_most(inputs: int) -> Check:
    return lambda node, ctx: f"no kernel for more than {inputs} inputs" if len(ctx.inputs(node)) > inputs else None


def unless_set(**neutral: Any) -> Check:
    def check(node: Node, ctx: splice.Context) -> str | None:
        changed = [name for name, value in neutral.items() if ctx.attributes(node).get(name, value) != value]
        return (
            f"no kernel for {node.op_type} with another {changed[0]} than {neutral[changed[0]]!r}" if changed else None
        )

    return check
