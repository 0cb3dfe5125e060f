"""Seeded random graphs of common operators, with shared and exposed inner values and open sizes."""

from __future__ import annotations

from collections.abc import Container, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from splice.testing.reference import reference
from splice.testing.written import from_text

Shape = tuple[int, ...]
Option = TypeVar("Option")
_SHAPES = [(2, 9, 7, 10), (1, 24, 6, 5), (3, 17, 33), (5, 70), (2, 3, 1, 19), (2, 16, 12)]


class _NotAllowed(Exception):
    pass


class RandomGraph:
    """A random model with its feeds. Each node is tried on the reference as it is added, so the model is valid.

    With few `operators` it may come out shorter than asked, or with no `model` at all.
    """

    def __init__(self, seed: int, nodes: int = 12, operators: Container[str] | None = None) -> None:
        self.rng = rng = np.random.default_rng(seed)
        self.feeds = {"x": rng.standard_normal(self.pick(_SHAPES)).astype(np.float32)}
        self.values: dict[str, NDArray[Any]] = dict(self.feeds)
        self.weights: dict[str, NDArray[Any]] = {}
        self.lines: list[str] = []
        self._operators = operators
        for _ in range(20 * nodes):
            if len(self.lines) < nodes:
                name = list(self.values)[-1] if rng.random() < 0.7 else self.pick(list(self.values))
                with suppress(_NotAllowed):
                    self.pick(_MOVES)(self, name, self.values[name].shape)
        made = list(self.values)[1:]
        outputs = made[-1:] + [name for name in made[:-1] if rng.random() < 0.2]
        self.text = "\n".join(self.lines)
        self.model = from_text(self.text, self.feeds, outputs, self.weights, rng.random() < 0.5) if made else b""

    def pick(self, options: Sequence[Option]) -> Option:
        return options[int(self.rng.integers(len(options)))]

    def constant(self, array: NDArray[Any]) -> str:
        name = f"w{len(self.weights)}"
        self.weights[name] = array
        return name

    def weight(self, *shape: int, scale: float = 1) -> str:
        return self.constant(np.asarray(self.rng.standard_normal(shape) * scale, np.float32))

    def add(self, op: str, *inputs: str) -> str:
        if self._operators is not None and op.partition("<")[0] not in self._operators:
            raise _NotAllowed
        name = f"v{len(self.lines)}"
        line = f"{name} = {op}({', '.join(inputs)})"
        feeds = {each: (self.values | self.weights)[each] for each in inputs}
        (results,) = reference(from_text(line, feeds, [name], {}, False), [feeds])
        self.values[name] = results[0]
        self.lines.append(line)
        return name


def _ints(*values: int) -> NDArray[np.int64]:
    return np.array(values, np.int64)


def _optional(g: RandomGraph, name: str) -> list[str]:
    """An optional input, given half of the time."""
    return g.pick([[], [name]])


def _unary(g: RandomGraph, x: str, shape: Shape) -> None:
    g.add(g.pick(["Relu", "Tanh", "Sigmoid", "Erf", "Neg", "Abs", "HardSwish", "LeakyRelu", "Identity"]), x)


def _binary(g: RandomGraph, x: str, shape: Shape) -> None:
    alike = [name for name, value in g.values.items() if value.shape == shape]
    partial = [size if g.rng.random() < 0.5 else 1 for size in shape[g.rng.integers(len(shape) + 1) :]]
    inputs = [x, g.pick(alike) if g.rng.random() < 0.6 else g.weight(*partial)]
    g.add(g.pick(["Add", "Add", "Sub", "Mul", "Max"]), *g.rng.permutation(inputs))


def _window(g: RandomGraph, sizes: Shape) -> tuple[list[int], str]:
    kernel = [min(size, g.pick([1, 2, 3, 3, 3])) for size in sizes]
    pads = [int(g.rng.integers(taps)) for taps in kernel * 2]
    return kernel, f"kernel_shape = {kernel}, pads = {pads}, strides = {[g.pick([1, 1, 1, 2]) for _ in sizes]}"


def _conv(g: RandomGraph, x: str, shape: Shape) -> None:
    if len(shape) in (3, 4):
        group = g.pick([1, 1, 1, *(n for n in (2, 3, shape[1]) if shape[1] % n == 0)])
        filters = group * (g.pick([1, 2, 5]) if group > 1 else g.pick([3, 16, 21, 40, 72]))
        kernel, attributes = _window(g, shape[2:])
        weights = g.weight(filters, shape[1] // group, *kernel, scale=(group / shape[1] / np.prod(kernel)) ** 0.5)
        g.add(f"Conv<group = {group}, {attributes}>", x, weights, *_optional(g, g.weight(filters)))


def _pool(g: RandomGraph, x: str, shape: Shape) -> None:
    if len(shape) in (3, 4):
        g.add(g.pick(["MaxPool<{}>", "AveragePool<{}>", "GlobalAveragePool"]).format(_window(g, shape[2:])[1]), x)


def _matmul(g: RandomGraph, x: str, shape: Shape) -> None:
    if len(shape) > 1 and g.rng.random() < 0.4:
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        g.add("MatMul", g.add("Tanh", x), g.add(f"Transpose<perm = {order}>", x))
    elif shape:
        batch = shape[1:-2] if g.rng.random() < 0.3 else ()
        g.add("MatMul", x, g.weight(*batch, shape[-1], g.pick([1, 7, 16, 40]), scale=shape[-1] ** -0.5))


def _statistic(g: RandomGraph, x: str, shape: Shape) -> None:
    if shape:
        axes = g.rng.permutation(len(shape))[: g.rng.integers(1, 3)]
        op = g.pick(["Softmax", "LogSoftmax", "LayerNormalization", "ReduceMean", "ReduceMax", "ReduceSum"])
        if op.startswith("Reduce"):
            keep = g.pick([0, 1, 1])
            reduced = g.add(f"{op}<keepdims = {keep}>", x, g.constant(_ints(*axes)))
            if keep and g.rng.random() < 0.7:
                g.add("Sub", x, reduced)
        elif op == "LayerNormalization":
            g.add(f"{op}<axis = {axes[0]}, epsilon = 0.1>", x, g.weight(*shape[axes[0] :]))
        else:
            g.add(f"{op}<axis = {axes[0]}>", x)


def _move(g: RandomGraph, x: str, shape: Shape) -> None:
    if not shape:
        return
    axis = int(g.rng.integers(len(shape)))
    match g.rng.integers(6):
        case 0:
            g.add(f"Transpose<perm = {g.rng.permutation(len(shape)).tolist()}>", x)
        case 1:
            dims = [[0] * axis + [-1], [-1, *shape[axis:]], [*shape[:axis], 1, *shape[axis:]], list(shape[::-1])]
            g.add("Reshape", x, g.constant(_ints(*g.pick(dims))))
        case 2:
            middle, beyond = shape[axis] // 2, shape[axis] + 99
            start, end, step = g.pick([(middle, beyond, 1), (0, 2**63 - 1, 2), (-1, -(2**63), -1), (-2, beyond, 1)])
            g.add("Slice", x, *(g.constant(_ints(value)) for value in (start, end, axis, step)))
        case 3:
            indices = g.rng.integers(-shape[axis], shape[axis], g.pick([(), (1,), (4,), (2, 3)]))
            g.add(f"Gather<axis = {axis}>", x, g.constant(indices))
        case 4 if np.prod(shape) < 5000:
            g.add("Expand", x, g.constant(_ints(2, *(3 if size == 1 else 1 for size in shape))))


def _concat(g: RandomGraph, x: str, shape: Shape) -> None:
    if shape and np.prod(shape) < 20000:
        axis = int(g.rng.integers(len(shape)))
        rest = shape[:axis] + shape[axis + 1 :]
        alike = [
            n for n, v in g.values.items() if v.ndim == len(shape) and v.shape[:axis] + v.shape[axis + 1 :] == rest
        ]
        g.add(f"Concat<axis = {axis}>", *g.rng.permutation([x, *(g.pick(alike) for _ in range(g.pick([1, 2])))]))


def _stretch(g: RandomGraph, x: str, shape: Shape) -> None:
    if len(shape) not in (3, 4) or np.prod(shape) > 5000:
        return
    rank = len(shape) - 2
    match g.rng.integers(3):
        case 0:
            scales = np.array([1, 1, *(g.pick([1, 2, 2, 3]) for _ in range(rank))], np.float32)
            roi = g.constant(np.zeros(0, np.float32))
            g.add(f'Resize<mode = "{g.pick(["nearest", "nearest", "linear"])}">', x, roi, g.constant(scales))
        case 1:
            kernel, strides = ([g.pick([1, 2, 2, 3]) for _ in range(rank)] for _ in range(2))
            filters = g.pick([1, 5, 16])
            weights = g.weight(shape[1], filters, *kernel, scale=shape[1] ** -0.5)
            g.add(f"ConvTranspose<strides = {strides}>", x, weights, *_optional(g, g.weight(filters)))
        case 2:
            pads = [int(g.rng.integers(min(size, 3))) for size in shape * 2]
            g.add(f'Pad<mode = "{g.pick(["constant", "edge", "reflect"])}">', x, g.constant(_ints(*pads)))


def _attend(g: RandomGraph, x: str, shape: Shape) -> None:
    if len(shape) in (3, 4) and shape[-2] < 80:
        alike = [name for name, value in g.values.items() if value.shape == shape]
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        scores = g.add("MatMul", g.add("Tanh", x), g.add(f"Transpose<perm = {order}>", g.add("Tanh", g.pick(alike))))
        for _ in range(g.rng.integers(3)):
            _binary(g, scores, g.values[scores].shape)
            scores = list(g.values)[-1]
        g.add("MatMul", g.add("Softmax", scores), g.pick(alike))


_MOVES = [
    _stretch,
    _attend,
    _move,
    _unary,
    _binary,
    _binary,
    _conv,
    _conv,
    _pool,
    _matmul,
    _statistic,
    _move,
    _move,
    _concat,
]
