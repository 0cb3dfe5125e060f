"""The table of operators, and what each asks of a node."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

from onnx_ir import Node

import splice

Function = TypeVar("Function", bound=Callable[..., Any])
Check = Callable[[Node, splice.Context], str | None]

FLOAT = ("float32",)
INTEGERS = ("int64", "int32", "int8", "uint8")
NUMBERS = FLOAT + INTEGERS
ANY = (*NUMBERS, "bool")


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    """Takes a Builder, the inputs, and by keyword the attributes that it names."""
    keywords: Collection[str] | None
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
    check: Check | None


RULES: dict[str, Rule] = {}


def rule(
    op_type: str,
    dtypes: Collection[str] = FLOAT,
    *,
    since: int = 1,
    sizes: Collection[int] = (),
    constants: Collection[int] = (),
    outputs: int | None = 1,
    symbolic: bool = False,
    light: bool = False,
    check: Check | None = None,
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters.values()
        keywords = None if any(p.kind is p.VAR_KEYWORD for p in parameters) else {p.name for p in parameters}
        RULES[op_type] = Rule(function, keywords, since, dtypes, sizes, constants, outputs, symbolic, light, check)
        return function

    return register
