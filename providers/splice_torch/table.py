"""How an operator is registered."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar

from onnx_ir import Node
from torch import Tensor

import splice
from splice_torch.types import HALVES

Function = TypeVar("Function", bound=Callable[..., Any])
Choice = TypeVar("Choice")
Check = Callable[[Node, splice.Context], str | None]
Arrange = Callable[[Sequence[Tensor | None], Mapping[str, Any]], Mapping[int, Callable[[], Tensor]]]

MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"


class Kind(enum.Enum):
    """What an operator costs, and so where it may run."""

    MEASURE = enum.auto()  # Reads only a shape. Its result is on the host.
    MOVE = enum.auto()  # Rearranges or picks elements. Runs on the host if its inputs are there.
    CHEAP = enum.auto()  # One pass over its inputs. Likewise.
    GROW = enum.auto()  # May make a large result of small inputs. Runs on the host only to give a size.
    HEAVY = enum.auto()  # Worth a transfer. Always on the device.
    UNIQUE = enum.auto()  # Random, or waits for the device: always there, and never in a CUDA graph.


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    keywords: frozenset[str] | None
    """None if it takes any."""
    kind: Kind
    sizes: Sequence[int] = ()
    literals: Sequence[int] = ()
    floats: bool = False
    factory: bool = False
    arrange: Arrange | None = None


table = splice.OpTable("torch")
"""Decides on versions and attributes. It runs nothing: `calls` binds the functions."""
OPERATORS: dict[tuple[str, str], dict[int, Operator]] = {}


def op(
    op_type: str,
    kind: Kind = Kind.CHEAP,
    *,
    domain: str = "",
    since: int = 1,
    sizes: Sequence[int] = (),
    literals: Sequence[int] = (),
    floats: bool = False,
    widen: bool = False,
    factory: bool = False,
    check: Check | None = None,
    arrange: Arrange | None = None,
) -> Callable[[Function], Function]:
    """As in `splice.OpTable`. A function may also name the keywords `device` and `result_type`.

    sizes: the inputs that decide shapes. They arrive as flat lists, and so have to be on the host.
    literals: the inputs that arrive as Python numbers if they are 0-d constants.
    floats: the first input must be a float.
    widen: compute 16-bit floats in float32, and round once at the end.
    arrange: from the inputs that are constants, ways to make better forms of some of them.
    """

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters.values()
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        keywords = None if takes_any else frozenset(each.name for each in parameters)
        runnable = _widened(function) if widen else function
        operator = Operator(runnable, keywords, kind, sizes, literals, floats, factory, arrange)
        OPERATORS.setdefault((domain, op_type), {})[since] = operator
        table.op(op_type, domain=domain, since=since, check=check)(function)
        return function

    return register


def operator_of(node: Node, ctx: splice.Context) -> Operator:
    versions = OPERATORS[node.domain, node.op_type]
    return versions[max(since for since in versions if since <= ctx.since_version(node))]


def _widened(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def compute(*inputs: Any, **attributes: Any) -> Any:
        if (dtype := inputs[0].dtype) not in HALVES:
            return function(*inputs, **attributes)
        result = function(*(x.float() if getattr(x, "dtype", None) in HALVES else x for x in inputs), **attributes)
        if isinstance(result, Tensor):
            return result.to(dtype)
        return tuple(x.to(dtype) if x.is_floating_point() else x for x in result)

    return compute


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for {rank} dimensions")
    return axis % rank


def choose(options: Mapping[Any, Choice], key: Any, name: str) -> Choice:
    if key not in options:
        raise ValueError(f"{name} must be one of {list(options)}, but is {key!r}")
    return options[key]


def at_most(inputs: int, outputs: int = 1) -> Check:
    def check(node: Node, ctx: splice.Context) -> str | None:
        if len(ctx.inputs(node)) > inputs:
            return f"only the first {inputs} inputs of {node.op_type} are implemented"
        if any(value.name for value in node.outputs[outputs:]):
            return f"only the first {outputs} of {node.op_type}'s outputs are implemented"
        return None

    return check
