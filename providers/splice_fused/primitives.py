"""The few operations that every ONNX node is lowered to. They know shapes, but no memory layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

from splice import WindowAxis
from splice_fused.expr import RESULT, Expr
from splice_fused.sizes import Shape, Size, hint, product, same_shape

_MIN_ROUNDED_DEPTH = 8
_EXACT = ("uint8", "int8", "int16")  # A uint16 holds the bits of a 16-bit float.


@dataclass(eq=False)
class Tensor:
    """A value that primitives read or write. Two are equal only if they are the same object."""

    shape: Shape
    dtype: str
    constant: NDArray[Any] | None = None
    """Its contents, if they are constant: perhaps in a narrower type, and perhaps mapped from the model's file."""

    def load(self) -> Expr:
        return Expr("load", self.dtype, payload=self)


@dataclass(eq=False)
class Primitive:
    """An operation from some tensors to one."""

    inputs: Sequence[Tensor]
    output: Tensor
    node: str = field(default="", kw_only=True)
    """The node that it stands for, as errors name it."""
    merged: tuple[str, ...] = field(default=(), kw_only=True)
    """The other nodes whose work it has taken over."""

    def reads(self) -> list[Tensor]:
        """Every tensor that it reads, once per reading."""
        return list(self.inputs)

    def is_well_typed(self) -> bool:
        """Whether its tensors have the types that its kernel takes. Native code would read past a narrower one."""
        types = [tensor.dtype for tensor in self.inputs]
        match self:
            case Product() | Conv() if self.exact:
                fitting = types[0] in ("uint8", "int8", "int16") and types[1] in ("int8", "int16")
            case Pool():
                fitting = types[0] in ("float32", "uint8", "int8")
            case BlockProduct() | RoundedBlocks() | Trees():
                fitting = types[0] == "float32"
            case Regions():
                fitting = types == ["float32", "float32", "int64"]
            case Suppression() | Coupling() | Memory():
                fitting = set(types) == {"float32"}
            case Best():
                fitting = types[0] in ("float32", "int32", "int8", "uint8")
            case Recurrence():
                fitting = {types[0], types[2], *types[4:]} == {"float32"} and (types[1] == "float32") != bool(
                    self.integers
                )
            case Product() | Normalize():
                fitting = set(types) == {self.output.dtype} <= {"float32", "float64"}
            case Reduce():
                fitting = types[0] in ("float32", "float64", "uint8", "int8")
            case Computation():
                fitting = set(types) <= {"float32"}
            case Scatter():
                fitting = types == [self.output.dtype, "int64", self.output.dtype]
            case Choice():
                fitting = types == ["bool", self.output.dtype, self.output.dtype]
            case Lookup():
                fitting = {*types, self.output.dtype} <= {"uint8", "int8"}
            case Concat():
                fitting = set(types) == {self.output.dtype}
            case _:
                fitting = True
        formulas = [getattr(self, name) for name in ("epilogue", "scores") if hasattr(self, name)]
        return fitting and all(formula.is_well_typed() for formula in formulas)

    def take_over(self, *others: Primitive) -> None:
        """Note that it now does the work of the others' nodes too."""
        self.merged += tuple(node for other in others for node in (other.node, *other.merged))


@dataclass(eq=False)
class Computation(Primitive):
    """A primitive that stores `epilogue`, in which RESULT is its own value.

    The epilogue's tensors broadcast to the output.
    """

    epilogue: Expr = field(default=RESULT, kw_only=True)

    def reads(self) -> list[Tensor]:
        return [*self.inputs, *self.epilogue.loads()]


@dataclass(eq=False)
class Map(Computation):
    """An elementwise computation. It has no inputs and no value of its own, only an epilogue."""


@dataclass(eq=False)
class Product(Computation):
    """[..., M, K] times [..., K, N], with the leading axes broadcast. Several constant matrices lie side by side."""

    precise: bool = field(default=False, kw_only=True)
    """Whether it stays in float32 at any precision, because its terms cancel."""

    @property
    def exact(self) -> bool:
        """Whether the factors are integers, and RESULT the bits of an int32. `integers.py` chooses their types."""
        return self.inputs[0].dtype in _EXACT

    @property
    def roundable(self) -> bool:
        """Whether bfloat16 may serve. A shallow product would gain nothing, and is often one of positions."""
        depth = self.inputs[1].shape[-2]
        return not self.precise and isinstance(depth, int) and depth >= _MIN_ROUNDED_DEPTH


@dataclass(eq=False)
class Conv(Computation):
    """The convolution of an NCHW image. The second input is constant weights, whose shape may lack the H axis.

    An image of integers has a third input, the number that it is padded with.
    """

    axes: Sequence[WindowAxis]
    groups: int

    @property
    def exact(self) -> bool:
        """As for a Product."""
        return self.inputs[0].dtype in _EXACT

    @property
    def is_depthwise(self) -> bool:
        filters, depth = self.inputs[1].shape[:2]
        return depth == 1 and filters == self.groups > 1


@dataclass(eq=False)
class BlockProduct(Computation):
    """[..., K] times quantised weights. The inputs after the first are constants, as MatMulNBits has them."""

    bits: int
    block: int
    rounded: bool = False
    """Whether the first input is the output of a RoundedBlocks."""

    @property
    def depth(self) -> Size:
        return product(self.inputs[1].shape) * 8 // self.bits // self.output.shape[-1]


@dataclass(eq=False)
class RoundedBlocks(Primitive):
    """[..., K] as bytes in blocks, for products with weights of so many bits. `generate.blocks` has the encoding."""

    bits: int
    block: int
    centred: bool


@dataclass(eq=False)
class Attention(Computation):
    """softmax(scores) @ V, of Q, K and V as [batch, head, position, size]. Neighbouring heads may share K and V."""

    scores: Expr
    """What the softmax is taken of. In it, RESULT is Q @ K transposed."""
    zeroed: Literal["never", "masked", "nan"]
    """Which rows of the softmax count as 0: those whose scores are all -inf, or all that come out NaN."""
    ends: Tensor | None = None
    """As [batch, query] of int32: the key from which on all scores are -inf. No row after a sequence's last is read."""

    def reads(self) -> list[Tensor]:
        return [*super().reads(), *self.scores.loads(), *filter(None, [self.ends])]


class IntegerWeights(NamedTuple):
    """What goes with a recurrence's R of integers. The constants have a number for each row of each direction."""

    scales: Tensor
    sums: Tensor
    left: str
    """The type that h is quantised to at each step."""


@dataclass(eq=False)
class Recurrence(Primitive):
    """All the steps of an RNN, GRU or LSTM.

    The inputs are the input's share of the gates as [time, batch, direction, gates], R, R's bias, the lengths, and the
    initial states. The output is [time + states, direction, batch, hidden]: each step's h, then the last states.
    """

    cell: Literal["rnn", "gru", "linear_gru", "lstm"]
    first_backward: int
    """The first direction that runs backwards in time."""
    integers: IntegerWeights | None = None


@dataclass(eq=False)
class Memory(Primitive):
    """Linear attention: for each head a matrix that decays, and to which each token adds its key times its value.

    The inputs are the queries as [batch, token, head, query, size]; the keys, the factors of decay and the values as
    [batch, token, head, size]; the first matrices; and for the delta rule, the rates as [batch, token, head].
    The output is a vector: each query times its matrix, and then the last matrices.
    """


@dataclass(eq=False)
class Trees(Primitive):
    """The sums of the votes, for rows of features. The other inputs are constants: roots, depths, nodes and votes."""


@dataclass(eq=False)
class Running(Primitive):
    """The running sum, product, maximum or minimum along an axis."""

    axis: int
    kind: Literal["sum", "product", "max", "min"]


@dataclass(eq=False)
class Scatter(Primitive):
    """A matrix, with the rows that the second input numbers replaced by those of the third, or combined with them."""

    kind: Literal["none", "sum", "product", "max", "min"] = "none"


@dataclass(eq=False)
class Best(Primitive):
    """The positions of the largest or smallest elements in each row, best first. The first of equals wins."""

    largest: bool


@dataclass(eq=False)
class Suppression(Primitive):
    """NonMaxSuppression of boxes and scores, for a greatest overlap and perhaps a least score.

    The output's first row starts with the number of boxes that were kept. Their rows follow, and the rest is undefined.
    """

    centred: bool
    limit: Size
    """The most boxes to keep of each class."""


@dataclass(eq=False)
class Regions(Computation):
    """RoiAlign of an NCHW image, for boxes in pixels as [left, top, right, bottom] and their images' numbers."""

    kind: Literal["mean", "max"]
    samples: int
    """Along each side of a bin, or 0 for about one to a pixel."""
    min_extent: float


@dataclass(eq=False)
class Coupling(Primitive):
    """The classes' probabilities, from rows with the probability that the first of each pair of classes wins."""


@dataclass(eq=False)
class Table(Primitive):
    """An array that Python makes of some sizes, before the native call."""

    make: Callable[..., NDArray[Any]]
    sizes: Sequence[Size]
    volatile: bool = False
    """Whether it is made for every run, and not only when the sizes change."""


@dataclass(eq=False)
class Pool(Computation):
    """The pooling of an NCHW image. A `padded_mean` counts the padding. RESULT is a float even for bytes."""

    axes: Sequence[WindowAxis]
    kind: Literal["max", "mean", "padded_mean"]


@dataclass(eq=False)
class Reduce(Computation):
    """A reduction over `axes`. The output keeps them, with size 1. Bytes are reduced as floats."""

    axes: Sequence[int]
    kind: Literal["sum", "mean", "max", "min"]


@dataclass(eq=False)
class Normalize(Computation):
    """A softmax or a norm along the sorted `axes`, taken as one.

    `layer` subtracts the mean. It and `rms` divide by the spread.
    """

    axes: Sequence[int]
    kind: Literal["softmax", "log_softmax", "layer", "rms"]
    epsilon: float = 0.0


@dataclass(eq=False)
class Gather(Primitive):
    """The slices of the first input along `axis` that the second input numbers."""

    axis: int
    batched: bool = False
    """Whether the indices begin with the axes before `axis`, so that each place there has its own."""


@dataclass(eq=False)
class Lookup(Primitive):
    """For each byte of the second input, the byte that it numbers among the 256 of the first, read as unsigned."""


@dataclass(eq=False)
class Concat(Primitive):
    """The inputs, joined along `axis`."""

    axis: int


@dataclass(eq=False)
class Choice(Primitive):
    """The second input if the first, a single bool, is true, and else the third. The other is not computed."""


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
    """The input's elements in the output's shape."""


@dataclass(eq=False)
class Expand(Primitive):
    """The input, broadcast to the output's shape."""


@dataclass(eq=False)
class Transpose(Primitive):
    """The input with its axes in another order."""

    order: Sequence[int]


@dataclass(eq=False)
class Slice(Primitive):
    """A part of the input, with a start and a step for every axis. The output's shape gives the counts."""

    starts: Sequence[Size]
    steps: Sequence[int]


def reshaped(x: Tensor, shape: Sequence[Size], add: Callable[[Primitive], Tensor]) -> Tensor:
    """x in another shape, through a Reshape that is given to `add`. A constant stays one, so it can be packed."""
    if same_shape(x.shape, shape):
        return x
    if x.constant is not None and x.constant.flags.c_contiguous and all(type(size) is int for size in shape):
        return Tensor(tuple(shape), x.dtype, x.constant.reshape(list(map(hint, shape))))
    return add(Reshape([x], Tensor(tuple(shape), x.dtype)))


def transposed(x: Tensor, order: Sequence[int], add: Callable[[Primitive], Tensor]) -> Tensor:
    """x with its axes in another order, through a Transpose that is given to `add`. A constant stays one."""
    shape = tuple(x.shape[axis] for axis in order)
    if x.constant is not None:
        return Tensor(shape, x.dtype, x.constant.transpose(order))
    return add(Transpose([x], Tensor(shape, x.dtype), order))


@dataclass
class Flow:
    """A partition as primitives, in running order."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    primitives: list[Primitive]
    shared: Sequence[tuple[int, int]] = ()
    """The inputs that may be overwritten, each with the output that would then lie there. Both are by number."""

    def users(self) -> dict[Tensor, list[Primitive]]:
        """Who reads each tensor, once per reading."""
        users: dict[Tensor, list[Primitive]] = {primitive.output: [] for primitive in self.primitives}
        for primitive in self.primitives:
            for tensor in primitive.reads():
                users.setdefault(tensor, []).append(primitive)
        return users

    def drop_dead(self) -> None:
        """Remove the primitives that no output depends on."""
        live, kept = set(self.outputs), []
        for primitive in reversed(self.primitives):
            if primitive.output in live:
                kept.append(primitive)
                live.update(primitive.reads())
        self.primitives = kept[::-1]
