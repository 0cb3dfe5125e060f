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

# Operators between DequantizeLinear and QuantizeLinear, as quantisation tools write them, from `x` to `a`.
_QUANTISED = {
    "convolution": (
        (1, 19, 9, 11),
        "w = DequantizeLinear<axis = 0>(filters8, scales) a = Conv<pads = [1, 0, 2, 1]>(x, w)",
    ),
    "strided convolution with a bias": (
        (2, 19, 9, 11),
        """w = DequantizeLinear<axis = 0>(filters8, scales) b = DequantizeLinear<axis = 0>(row32, bias_scales)
        a = Conv<strides = [2, 3], dilations = [2, 1]>(x, w, b)""",
    ),
    "convolution and activation": ((1, 19, 9, 11), "w = DequantizeLinear(filters8, fine) b = Conv(x, w) a = Relu(b)"),
    "product": ((2, 7, 19), "w = DequantizeLinear<axis = 1>(matrix8, scales) a = MatMul(x, w)"),
    "linear": (
        (7, 19),
        """w = DequantizeLinear<axis = 0>(matrix8, scales) b = DequantizeLinear<axis = 0>(row32, bias_scales)
        a = Gemm<transB = 1>(x, w, b)""",
    ),
    "pooling": ((1, 19, 9, 11), "a = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)"),
    "residual": (
        (1, 19, 9, 11),
        """w = DequantizeLinear(filters8, fine) b = Conv<pads = [1, 1, 1, 1]>(x, w) c = QuantizeLinear(b, coarse, zero)
        d = DequantizeLinear(c, coarse, zero) a = Add(d, x)""",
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


def quantised_cases() -> Iterator[Case]:
    """Scales are powers of two and sums are small, so float32 is exact and integers give the very same results."""
    rng = np.random.default_rng(0)
    scales = np.float32(2) ** rng.integers(-6, -3, 19).astype(np.float32)
    weights: dict[str, NDArray[Any]] = {
        "fine": np.array(2**-4, np.float32),
        "coarse": np.array(2**-1, np.float32),
        "zero": np.array(120, np.uint8),
        "scales": scales,
        "bias_scales": scales / 16,
        "filters8": rng.integers(-8, 9, (19, 19, 3, 3), np.int8),
        "matrix8": rng.integers(-40, 41, (19, 19), np.int8),
        "row32": rng.integers(-2000, 2000, 19, np.int32),
    }
    for name, (shape, text) in _QUANTISED.items():
        feeds = [{"x8": rng.integers(0, 256, shape, np.uint8)} for _ in range(2)]
        whole = f"x = DequantizeLinear(x8, fine, zero) {text} y = QuantizeLinear(a, coarse, zero)"
        yield Case(f"quantised {name}", GRAPHS, from_text(whole, feeds[0], ["y"], weights, False), feeds, threads=True)
