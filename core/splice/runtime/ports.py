"""A model's inputs and outputs, as plain data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from splice.errors import InvalidArgument
from splice.system.wording import listed, shape_text, suggestion

Dims = tuple[int | str | None, ...]


@dataclass(frozen=True)
class NodeArg:
    """An input or output. A dimension is a size, a name, or None; `type` reads like `tensor(float)`."""

    name: str
    shape: list[int | str | None]
    type: str


@dataclass(frozen=True)
class ModelMetadata:
    """What a model's file says about the model itself."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Port:
    """An input or output, with all that checking a feed needs."""

    name: str
    type: str
    dtype: np.dtype[Any] | None
    """The type of its elements. None unless it is a tensor."""
    shape: Dims | None
    """Its dimensions. None if not even the rank is known."""
    element: Port | None = None
    """What a sequence or an optional holds."""
    accepted: list[tuple[int, ...] | None] = field(default_factory=lambda: [None], init=False, compare=False)
    """Holds the last shape that passed the check, which need not be checked again."""

    def is_open(self) -> bool:
        """Whether it is a tensor that may have more than one shape."""
        return self.dtype is not None and (self.shape is None or not all(isinstance(dim, int) for dim in self.shape))

    def node_arg(self) -> NodeArg:
        return NodeArg(self.name, list(self.shape or ()), self.type)


class Signature(NamedTuple):
    """What a model declares of itself. It is the same for all its plans."""

    inputs: Mapping[str, Port]
    """The inputs that every run must feed."""
    overridable: Mapping[str, Port]
    """The initializers that are inputs too, and that a run may feed."""
    overrides_intended: bool
    """Whether the model offers those on purpose. Before IR version 4, every initializer had to be an input."""
    outputs: tuple[str, ...]
    tensors: Mapping[str, Sequence[str]]
    """The tensors that a name given to `run` stands for: a tensor for itself, and a node for its outputs."""
    metadata: ModelMetadata


def no_such_input(name: object, inputs: Mapping[str, Port]) -> InvalidArgument:
    return InvalidArgument(
        f"The model has no input {name!r}.{suggestion(name, inputs)} Its inputs are {listed(inputs)}."
    )


def resized_ports(inputs: Mapping[str, Port], shapes: Mapping[str, Sequence[Any]]) -> dict[str, Port]:
    """The inputs that `shapes` names, with those shapes."""
    if not isinstance(shapes, Mapping):
        raise InvalidArgument(f"resize takes a dict from input name to shape, but got {type(shapes).__name__}.")
    for name in shapes:
        if name not in inputs:
            raise no_such_input(name, inputs)
    return {name: _resized(inputs[name], shape) for name, shape in shapes.items()}


def _resized(port: Port, shape: Sequence[Any]) -> Port:
    if not isinstance(shape, list | tuple | np.ndarray) or not all(map(_is_dimension, shape)):
        raise InvalidArgument(
            f"The new shape of {port.name!r} must be a list of sizes, with None for one left open, but is {shape!r}."
        )
    if port.dtype is None or (port.shape is not None and len(shape) != len(port.shape)):
        raise InvalidArgument(
            f"Input {port.name!r} is a {port.type} of shape {shape_text(port.shape or ())}, so it cannot take "
            f"the shape {shape_text(shape)}. Keep the number of dimensions."
        )
    return replace(port, shape=tuple(int(dim) if isinstance(dim, Integral) else dim for dim in shape))


def _is_dimension(dim: object) -> bool:
    return dim is None or isinstance(dim, str) or (isinstance(dim, Integral) and 0 <= int(dim) < 2**63)
