"""The provider's table, and what it notes of each operator."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from onnx_ir import Node, TensorType
from torch import Tensor

import splice
from splice import axis_of as axis_of
from splice import option_of as option_of
from splice_torch.types import FLOAT_TYPES, HALVES, NIBBLES, TORCH_TYPES

Function = TypeVar("Function", bound=Callable[..., Any])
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
class Traits:
    """How a program treats an operator and its inputs."""

    kind: Kind
    sizes: Sequence[int] = ()
    """The inputs that decide shapes. They arrive as flat lists, and so have to be on the host."""
    literals: Sequence[int] = ()
    """The inputs that arrive as Python numbers if they are 0-d constants."""
    arrange: Arrange | None = None
    """From the inputs that are constants, ways to make better forms of some of them. 4-bit ones arrive as int8."""
    widen: bool = False
    """Whether it computes 16-bit floats in float32, and rounds once at the end, unless a lower precision is chosen."""
    masks: Sequence[int] = ()
    """The inputs that stay float32 at a lower precision, in which their lowest numbers would be infinite."""
    eager: bool = False
    """Whether it is kept from torch.compile, which would unroll its loop or cannot see the tensors that it holds."""


def _only_torch_types(node: Node, ctx: splice.Context) -> str | None:
    for value in filter(None, (*ctx.inputs(node), *node.outputs)):
        if value.type is not None and not isinstance(value.type, TensorType):
            return "torch computes with tensors only"
        packed = node.op_type == "GatherBlockQuantized" and value.dtype in NIBBLES and ctx.constant(value) is not None
        if value.dtype and value.dtype not in TORCH_TYPES and not packed:
            return f"torch does not compute with {value.dtype.name.lower()}"
    return None


table = splice.OpTable(
    "torch",
    check=_only_torch_types,
    reasons={"types": "torch has {op_type} for floats only"},
    supplied=("device", "result_type"),
)
_FLOATS = [each.numpy() for each in FLOAT_TYPES]


def op(
    op_type: str,
    kind: Kind = Kind.CHEAP,
    *,
    sizes: Sequence[int] = (),
    literals: Sequence[int] = (),
    arrange: Arrange | None = None,
    floats: bool = False,
    widen: bool = False,
    masks: Sequence[int] = (),
    eager: bool = False,
    **options: Any,
) -> Callable[[Function], Function]:
    """`splice.OpTable.op`, with the fields of `Traits`. A function may also name `device` and `result_type`.

    floats: the first input must be a float.
    """
    traits = Traits(kind, sizes, literals, arrange, widen, masks, eager)
    return table.op(op_type, types=_FLOATS if floats else None, traits=traits, **options)


def widened(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, computing 16-bit floats in float32."""

    def compute(*inputs: Any) -> Any:
        dtype = inputs[0].dtype
        if dtype not in HALVES:
            return function(*inputs)
        result = function(*(x.float() if getattr(x, "dtype", None) in HALVES else x for x in inputs))
        if isinstance(result, Tensor):
            return result.to(dtype)
        return tuple(x.to(dtype) if x.is_floating_point() else x for x in result)

    return compute
