"""Graphs written as text: the patterns that providers fuse, whole and with each inner value an output too."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.parser
from numpy.typing import NDArray

from splice.testing.case import GRAPHS, Case, Feeds
from splice.testing.generated import as_model, declared, every_node

OPSET = 18

_ROWS, _IMAGE = {"x": (2, 7, 19)}, {"x": (1, 19, 9, 11)}
_PATTERNS: dict[str, tuple[Mapping[str, tuple[int, ...]], str]] = {
    "linear": (_ROWS, "a = MatMul(x, matrix) b = Add(a, row) y = Relu(b)"),
    "convolution": (_IMAGE, "a = Conv<pads = [1, 1, 1, 1]>(x, filters, row) b = Add(a, x) y = Relu(b)"),
    "convolution and activation": (_IMAGE, "a = Conv(x, filters) y = Relu(a)"),
    "normalised convolution": (
        _IMAGE,
        "a = Conv(x, filters) b = BatchNormalization(a, row, row, row, square) y = Relu(b)",
    ),
    "product and sum": (_ROWS, "a = Mul(x, row) y = Add(a, x)"),
    "sum and activation": (_ROWS, "a = Add(x, row) y = Relu(a)"),
    "swish": (_ROWS, "a = Sigmoid(x) y = Mul(x, a)"),
    "GELU": (_ROWS, "a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)"),
    "layer norm": (
        _ROWS,
        """a = ReduceMean(x, last) b = Sub(x, a) c = Pow(b, two) d = ReduceMean(c, last) e = Add(d, half) f = Sqrt(e)
        g = Div(b, f) h = Mul(g, row) y = Add(h, row)""",
    ),
    "attention": (
        {"q": (2, 3, 7, 16), "k": (2, 3, 19, 16), "v": (2, 3, 19, 16), "mask": (2, 1, 1, 19)},
        """a = Transpose<perm = [0, 1, 3, 2]>(k) b = MatMul(q, a) c = Mul(b, half) d = Add(c, mask) e = Softmax(d)
        y = MatMul(e, v)""",
    ),
}


def from_text(
    text: str, feeds: Feeds, outputs: Sequence[str], weights: Mapping[str, NDArray[Any]], open_sizes: bool
) -> bytes:
    """A model of the nodes in `text`, which is in ONNX's syntax. Weights that it does not use are left out."""
    graph = onnx.parser.parse_graph(f"graph () => () {{ {text} }}")
    used = {name for node in every_node(graph) for name in node.input}
    graph.input.extend(declared(feeds, open_sizes))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    graph.initializer.extend(onnx.numpy_helper.from_array(w, name) for name, w in weights.items() if name in used)
    return as_model(graph, OPSET)


def pattern_cases() -> Iterator[Case]:
    rng = np.random.default_rng(0)
    numbers = {"root": 2**0.5, "one": 1, "two": 2, "half": 0.5, "square": rng.random(19) + 0.5}
    numbers |= {
        "row": rng.normal(size=19),
        "matrix": rng.normal(size=(19, 19)),
        "filters": rng.normal(size=(19, 19, 3, 3)),
    }
    weights = {name: np.asarray(value, np.float32) for name, value in numbers.items()} | {"last": np.array([-1])}
    for name, (shapes, text) in _PATTERNS.items():
        feeds = [{key: rng.standard_normal(shape, np.float32) for key, shape in shapes.items()} for _ in range(2)]
        yield Case(name, GRAPHS, from_text(text, feeds[0], ["y"], weights, False), feeds, threads=True)
        for inner in re.findall(r"\b([a-h]) = ", text):
            model = from_text(text, feeds[0], ["y", inner], weights, False)
            yield Case(f"{name}, {inner} exposed", GRAPHS, model, feeds)
