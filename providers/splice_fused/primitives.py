"""The few operations that every ONNX node is lowered to. They know shapes, but no memory layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from numpy.typing import NDArray

from splice import WindowAxis
from splice_fused.expr import RESULT, Expr
from splice_fused.sizes import Shape, Size


@dataclass(eq=False)
class Tensor:
    shape: Shape
    dtype: str
    constant: NDArray[Any] | None = None

    def load(self) -> Expr:
        return Expr("load", self.dtype, payload=self)


@dataclass(eq=False)
class Primitive:
    inputs: Sequence[Tensor]
    output: Tensor
    node: str = field(default="", kw_only=True)
    """The node that it stands for, as errors name it."""

    def reads(self) -> list[Tensor]:
        return list(self.inputs)


@dataclass(eq=False)
class Computation(Primitive):
    """Stores `epilogue`, in which RESULT is its own value. The epilogue's tensors broadcast to the output."""

    epilogue: Expr = field(default=RESULT, kw_only=True)

    def reads(self) -> list[Tensor]:
        return [*self.inputs, *self.epilogue.loads()]


@dataclass(eq=False)
class Map(Computation):
    """Only an epilogue."""


@dataclass(eq=False)
class Product(Computation):
    """[..., M, K] times [..., K, N], with the leading axes broadcast."""


@dataclass(eq=False)
class Conv(Computation):
    """Of an NCHW image. The second input is constant weights, whose shape may lack the H axis."""

    axes: Sequence[WindowAxis]
    groups: int


@dataclass(eq=False)
class Pool(Computation):
    """Of an NCHW image. A `padded_mean` counts the padding."""

    axes: Sequence[WindowAxis]
    kind: Literal["max", "mean", "padded_mean"]


@dataclass(eq=False)
class Reduce(Computation):
    """The output keeps the axes, with size 1."""

    axes: Sequence[int]
    kind: Literal["sum", "mean", "max", "min"]


@dataclass(eq=False)
class Normalize(Computation):
    """Along the sorted `axes`, taken as one. `layer` subtracts the mean; it and `rms` divide by the spread."""

    axes: Sequence[int]
    kind: Literal["softmax", "log_softmax", "layer", "rms"]
    epsilon: float = 0.0


@dataclass(eq=False)
class Gather(Primitive):
    axis: int


@dataclass(eq=False)
class Concat(Primitive):
    axis: int


@dataclass(eq=False)
class Sizes(Primitive):
    """An int64 tensor that holds sizes."""

    values: Sequence[Size]


@dataclass(eq=False)
class Count(Primitive):
    """The integers start, start + step, and so on."""

    start: Size
    step: Size


@dataclass(eq=False)
class Reshape(Primitive):
    pass


@dataclass(eq=False)
class Expand(Primitive):
    pass


@dataclass(eq=False)
class Transpose(Primitive):
    order: Sequence[int]


@dataclass(eq=False)
class Slice(Primitive):
    """With a start and a step for every axis; the output's shape gives the counts."""

    starts: Sequence[Size]
    steps: Sequence[int]


@dataclass
class Flow:
    """A partition as primitives, in running order."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    primitives: list[Primitive]

    def users(self) -> dict[Tensor, list[Primitive]]:
        """Who reads each tensor, once per reading."""
        users: dict[Tensor, list[Primitive]] = {primitive.output: [] for primitive in self.primitives}
        for primitive in self.primitives:
            for tensor in primitive.reads():
                users.setdefault(tensor, []).append(primitive)
        return users

    def drop_dead(self) -> None:
        live, kept = set(self.outputs), []
        for primitive in reversed(self.primitives):
            if primitive.output in live:
                kept.append(primitive)
                live.update(primitive.reads())
        self.primitives = kept[::-1]
