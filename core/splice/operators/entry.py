"""One form of one operator in a table: its function, and what that function can take."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from splice.contract import Context
from splice.system.imports import imported

if TYPE_CHECKING:
    from onnx_ir import Node

    from splice.operators.inferred import Infer

Check = Callable[["Node", Context], str | None]
"""Gives a reason to decline a node, or None."""

ANY_KEYWORD = "**"  # Among a function's keywords if it takes any.


@dataclass(frozen=True)
class Parameters:
    """What a function needs from a node in order to be called."""

    positional: tuple[str, ...] = ()
    positional_only: tuple[str, ...] = ()
    variadic: bool = False
    required: tuple[str, ...] = ()
    exact: bool = False
    """False if a call that does not fit may still succeed: a decorator can add or drop arguments."""


@dataclass(frozen=True)
class Limits:
    """Which nodes a function implements. `OpTable.op` describes the fields."""

    types: frozenset[np.dtype[Any]] | None = None
    constants: Collection[int] = ()
    max_inputs: int | None = None
    max_outputs: int | None = None
    neutral: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class OpEntry:
    """What `OpTable.find` gives: a registered `function`, with the `traits` that were registered beside it."""

    function: Callable[..., Any]
    keywords: frozenset[str]
    """The names of the function's parameters, with "**" if it takes any keyword."""
    check: Check | None
    factory: bool
    # Released pickles lack the fields below, and get these defaults from the class.
    traits: Any = None
    _limits: Limits = Limits()
    _parameters: Parameters = Parameters()
    _infer: Infer | None = None

    def attributes(self, node: Node, ctx: Context, **supplied: Any) -> dict[str, Any]:
        """The keywords to call the function with: the attributes that it takes, with the schema's defaults.

        `num_outputs`, and each of `supplied`, is among them only if the function names it. For an operator outside
        the standard, a default is given only to a parameter that has none of its own.
        """
        keywords = self.keywords
        chosen = {name: value for name, value in supplied.items() if name in keywords}
        if "num_outputs" in keywords:
            chosen["num_outputs"] = len(node.outputs)
        attributes = ctx.attributes(node)
        chosen |= {name: value for name, value in attributes.items() if name in keywords or ANY_KEYWORD in keywords}
        schemas = imported("splice.operators.schemas")
        if not schemas.is_standard(node):
            defaults = schemas.schema_defaults(node.domain, node.op_type, ctx.since_version(node))
            chosen |= {n: defaults[n] for n in self._parameters.required if n in defaults and n not in chosen}
        return chosen

    def bind(self, node: Node, ctx: Context, **supplied: Any) -> Callable[..., Any]:
        """The node as a function of its inputs alone. A factory is called now, and what it raises passes through."""
        return self._bound(self.attributes(node, ctx, **supplied))

    def _bound(self, attributes: Mapping[str, Any]) -> Callable[..., Any]:
        if self.factory:
            return self.function(**attributes)
        return partial(self.function, **attributes) if attributes else self.function


def read_signature(function: Callable[..., Any], supplied: Collection[str]) -> tuple[frozenset[str], Parameters]:
    """The function's keywords, and the parameters that are left for a node to fill."""
    if isinstance(function, np.ufunc):
        return frozenset(), Parameters()
    every = inspect.signature(function).parameters.values()
    keywords = frozenset(ANY_KEYWORD if each.kind is each.VAR_KEYWORD else each.name for each in every)
    outer = function.func if isinstance(function, partial) else function
    if not inspect.isroutine(outer) and not hasattr(outer, "__wrapped__"):  # An object that can be called.
        outer = type(outer).__call__
    decorated = hasattr(outer, "__wrapped__")
    filled = {*supplied, "num_outputs"}
    by_decorator = _with_defaults(outer) if decorated else set()
    named = [
        each for each in every if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) and each.name not in filled
    ]
    return keywords, Parameters(
        positional=tuple(each.name for each in named if each.kind is not each.KEYWORD_ONLY),
        positional_only=tuple(each.name for each in named if each.kind is each.POSITIONAL_ONLY),
        variadic=any(each.kind is each.VAR_POSITIONAL for each in every),
        required=tuple(each.name for each in named if each.default is each.empty and each.name not in by_decorator),
        exact=not decorated,
    )


def _with_defaults(wrapper: Callable[..., Any]) -> set[str]:
    """The parameters to which a decorator's own function gives a default."""
    try:
        parameters = inspect.signature(wrapper, follow_wrapped=False).parameters.values()
    except ValueError:  # It is written in C.
        return set()
    return {each.name for each in parameters if each.default is not each.empty}
