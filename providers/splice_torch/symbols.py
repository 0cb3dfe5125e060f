"""The host's arithmetic on sizes while torch.compile traces a program, and those sizes are symbols.

A host value is then a real tensor, or `Symbols`. Whole-number arithmetic and rearranging keep the symbols. Anything
else asks them for their values, upon which torch compiles anew for other sizes.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from splice_torch.memory import CPU, from_array

tracing: ContextVar[bool] = ContextVar("tracing", default=False)
"""Whether this thread's tensors are stand-ins, without values."""

_INT32_END = 2**31
_SIZE_TYPES = (torch.int64, torch.int32)
_MOVES = {"Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}


@dataclass(frozen=True)
class Symbols:
    """A small tensor of whole numbers, of which some may be symbols."""

    items: Sequence[Any]
    shape: Sequence[int]
    dtype: torch.dtype = torch.int64


Hosted = Symbols | Tensor


def _quotient(a: Any, b: Any) -> Any:
    """a / b, rounded towards 0."""
    size = (a if a >= 0 else -a) // (b if b >= 0 else -b)
    return size if (a >= 0) == (b >= 0) else -size


def _comparing(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], bool]:
    return lambda a, b: bool(compare(a, b))  # torch notes the answer as a condition of the compiled code.


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _quotient,
    "Neg": operator.neg,
    "Cast": lambda x: x,
    "Max": lambda *xs: reduce(torch.sym_max, xs),
    "Min": lambda *xs: reduce(torch.sym_min, xs),
    "Where": lambda condition, x, y: x if condition else y,
    "Equal": _comparing(operator.eq),
    "Less": _comparing(operator.lt),
    "LessOrEqual": _comparing(operator.le),
    "Greater": _comparing(operator.gt),
    "GreaterOrEqual": _comparing(operator.ge),
}


def on_sizes(name: str, function: Callable[..., Any], result_type: torch.dtype | None) -> Callable[..., Any]:
    """What stands for a host operator's function in a trace."""
    if name == "Shape":
        part = slice(*map(getattr(function, "keywords", {}).get, ("start", "end")))
        return lambda x: Symbols(x.shape[part], [len(x.shape[part])])
    if name == "Size":
        return lambda x: Symbols([math.prod(x.shape)], [])

    gives_sizes = result_type in _SIZE_TYPES or (result_type == torch.bool and name != "Cast")

    def run(*inputs: Any) -> Any:
        if any(isinstance(x, Symbols) for x in inputs):
            if name == "Concat" or (name in _MOVES and isinstance(inputs[0], Symbols)):
                return _moved(function, inputs, len(inputs) if name == "Concat" else 1)
            if (
                name in _ELEMENTWISE
                and result_type
                and gives_sizes
                and not any(x.dtype.is_floating_point for x in inputs)
            ):
                return _mapped(_ELEMENTWISE[name], inputs, result_type)
            if name == "Mod" and all(each >= 0 for x in inputs for each in listed(x)):
                return _mapped(operator.mod, inputs, inputs[0].dtype)
        with _disable_current_modes():
            return function(*map(_fixed, inputs))

    return run


def is_stand_in(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor


def can_look_at(tensor: Tensor) -> bool:
    """Whether an operator may choose its way by the tensor's values: that neither waits nor spoils a trace."""
    return tensor.is_cpu and not tracing.get()


def listed(x: Hosted) -> list[Any]:
    with _disable_current_modes():
        return _items(x)


def staged(x: Hosted, device: torch.device) -> Tensor:
    """The value on the device, made there and not copied."""
    items, device = listed(x), CPU if device.type == "cpu" else device
    if any(isinstance(item, torch.SymInt) for item in items):
        return torch.stack([torch.full((), item, dtype=x.dtype, device=device) for item in items]).reshape(x.shape)
    return torch.tensor(items, dtype=x.dtype, device=device).reshape(x.shape)


def of_array(array: NDArray[Any]) -> Tensor:
    with _disable_current_modes():
        return from_array(array)


def received(items: Sequence[Any], shape: Sequence[int], dtype: torch.dtype) -> Hosted:
    """A host value from the numbers that torch.compile was given."""
    with _disable_current_modes():
        value = Symbols(items, [int(size) for size in shape], dtype)
        return value if dtype in _SIZE_TYPES else _fixed(value)


def _items(x: Hosted) -> list[Any]:
    return list(x.items) if isinstance(x, Symbols) else x.reshape(-1).tolist()


def _fixed(x: Any) -> Any:
    """An input with the values of its symbols."""
    if isinstance(x, Symbols):
        return torch.tensor(_fixed(list(x.items)), dtype=x.dtype).reshape(x.shape)
    if isinstance(x, list):
        return list(map(_fixed, x))
    return int(x) if isinstance(x, torch.SymInt) else float(x) if isinstance(x, torch.SymFloat) else x


def _numbered(values: Sequence[Hosted]) -> tuple[list[Any], list[Tensor]]:
    """All the values' items in one list, and for each value a tensor of its items' places there."""
    items: list[Any] = []
    places = []
    for value in values:
        own = _items(value)
        places.append(torch.arange(len(items), len(items) + len(own)).reshape(value.shape))
        items += own
    return items, places


def _moved(function: Callable[..., Any], inputs: Sequence[Any], data_count: int) -> Symbols | tuple[Symbols, ...]:
    """Rearrange the first inputs' items, by running the operator on their places."""
    with _disable_current_modes():
        items, places = _numbered(inputs[:data_count])
        results = function(*places, *map(_fixed, inputs[data_count:]))

    def looked_up(result: Tensor) -> Symbols:
        return Symbols([items[place] for place in listed(result)], result.shape, inputs[0].dtype)

    return looked_up(results) if isinstance(results, Tensor) else tuple(map(looked_up, results))


def _mapped(function: Callable[..., Any], inputs: Sequence[Hosted], dtype: torch.dtype) -> Hosted:
    """Apply the function to each place's items. The trace must see that arithmetic, and not that of the places."""
    with _disable_current_modes():
        items, places = _numbered(inputs)
        spread = torch.broadcast_tensors(*places)  # type: ignore[no-untyped-call]
    results = [function(*(items[place] for place in row)) for row in zip(*map(listed, spread), strict=True)]
    if dtype == torch.int32:
        results = [x if -_INT32_END <= x < _INT32_END else (x + _INT32_END) % 2**32 - _INT32_END for x in results]
    return received(results, spread[0].shape, dtype)
