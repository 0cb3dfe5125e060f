"""The provider's table, and what its operators share."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import splice
from splice import axis_of as axis_of
from splice import option_of as option_of
from splice.errors import InvalidArgument, SpliceError
from splice_numpy.blas import guarded
from splice_numpy.imports import late_onnx

if TYPE_CHECKING:
    from onnx_ir import Node

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"

table = splice.OpTable("numpy", widen=True)

_HALVES = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))
_TYPE_NAMES = """
    float32 uint8 int8 uint16 int16 int32 int64 object bool float16 float64 uint32 uint64 complex64 complex128 bfloat16
    float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4 int4 float4_e2m1fn float8_e8m0fnu
"""
_ELEMENT_TYPES = dict(enumerate(map(np.dtype, _TYPE_NAMES.split()), 1))  # ONNX's, by their numbers.


@dataclass(frozen=True)
class Traits:
    blas: bool
    """Whether it multiplies matrices, and so uses BLAS's threads."""


def op(
    op_type: str, *, widen: bool = False, blas: bool = False, factory: bool = False, **options: Any
) -> Callable[[Function], Function]:
    """`splice.OpTable.op`, with numpy's errors made Splice's.

    widen: compute 16-bit floats in float32 even if their types were not known when the model was loaded.
    blas: it multiplies matrices.
    """

    def runnable(function: Callable[..., Any]) -> Callable[..., Any]:
        function = guarded(function) if blas else function
        return _checked(_widened(function) if widen else function)

    def register(function: Function) -> Function:
        made = _checked(lambda **attributes: runnable(function(**attributes))) if factory else runnable(function)
        table.op(op_type, factory=factory, traits=Traits(blas), **options)(wraps(function)(made))
        return function

    return register


def _checked(function: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*inputs: Any, **attributes: Any) -> Any:
        try:
            return function(*inputs, **attributes)
        except (TypeError, AttributeError):
            if any(isinstance(x, list | dict) for x in inputs):  # Inference does not always know that it is one.
                raise InvalidArgument("it got a sequence or a map where it takes a tensor.") from None
            raise
        except (ValueError, IndexError, ArithmeticError) as error:  # Sizes or indices do not fit.
            if isinstance(error, SpliceError) and not isinstance(error, LookupError):  # It is worded already.
                raise
            shapes = ", ".join(str(list(x.shape)) for x in inputs if isinstance(x, np.ndarray))
            advice = f" (its inputs have shapes {shapes}). Check the feeds' shapes and values" if shapes else ""
            raise InvalidArgument(f"{str(error).strip().rstrip('.')}{advice}.") from error

    return checked


def _widened(function: Callable[..., Any]) -> Callable[..., Any]:
    def compute(*inputs: Any, **attributes: Any) -> Any:
        dtype = inputs[0].dtype
        if dtype not in _HALVES:
            return function(*inputs, **attributes)
        result = function(
            *(x if x is None or x.dtype not in _HALVES else x.astype(np.float32) for x in inputs), **attributes
        )
        first, *rest = result if isinstance(result, tuple) else (result,)
        return first.astype(dtype), *(x.astype(dtype) if x is not None and x.dtype == np.float32 else x for x in rest)

    return compute


def numpy_type(element_type: int) -> np.dtype[Any]:
    if element_type in _ELEMENT_TYPES:
        return _ELEMENT_TYPES[element_type]
    onnx = late_onnx()
    if element_type not in onnx.helper.get_all_tensor_dtypes():
        raise ValueError(f"{element_type} is not one of ONNX's element types")
    return onnx.helper.tensor_dtype_to_np_dtype(element_type)


def remembering(function: Callable[..., Array]) -> Callable[..., Array]:
    """Keep the last result for as long as the first argument lives, so that weights are unpacked only once.

    Arrays are told apart by identity. No tensor changes during its life, and a feed is a new object in each run.
    """
    kept: dict[int, tuple[Sequence[Any], Array]] = {}

    def remembered(first: Array, *rest: Any) -> Array:
        last = kept.get(id(first))
        if last and all(map(_alike, last[0], rest)):
            return last[1]
        result = function(first, *rest)
        result.flags.writeable = False
        if last is None:
            weakref.finalize(first, kept.pop, id(first), None)
        kept[id(first)] = rest, result
        return result

    return remembered


def _alike(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, int | tuple) and isinstance(b, int | tuple) and a == b)


def only_if_open(*sizes: tuple[int, int]) -> Callable[[Node, splice.Context], str | None]:
    """A check for an operator whose function body needs these sizes, each an input and an axis, at load time.

    The node is taken only if one is open. Otherwise it is inlined, so that a faster provider can run its parts.
    """

    def check(node: Node, ctx: splice.Context) -> str | None:
        inputs = ctx.inputs(node)
        if any(value and not value.dtype for value in inputs):  # A body needs the types too.
            return None
        for position, axis in sizes:
            value = inputs[position]
            shape = None if value is None else value.shape
            if shape is None or not -len(shape) <= axis < len(shape) or not isinstance(shape[axis], int):
                return None
        return "with known sizes it runs as its function body, which needs valid attributes"

    return check
