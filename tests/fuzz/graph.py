"""A graph under construction. Each node is tried on the reference as it is added, so the graph is valid."""

import logging

import numpy as np
import onnx.parser
import onnx_ir as ir

import splice
from splice.errors import InvalidArgument
from splice.prepare.context import GraphContext
from splice.testing.reference import reference
from splice.testing.written import OPSET, from_text
from splice_numpy.provider import NumpyProvider

logging.getLogger("onnx_ir.serde").setLevel(logging.ERROR)  # It warns of the inputs of a node that stands alone.

MAX_ELEMENTS = 60_000
# These round nothing, so every provider must give the same bits, and a step function may follow them.
EXACT = {
    *("Abs", "And", "ArgMax", "Cast", "Ceil", "Clip", "Concat", "Equal", "Expand", "Flatten", "Floor", "Gather"),
    *("GatherElements", "Greater", "Identity", "Less", "Max", "MaxPool", "Min", "Neg", "Not", "Or", "Pad", "ReduceMax"),
    *("ReduceMin", "Relu", "Reshape", "Round", "Sign", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Trilu"),
    *("Unsqueeze", "Where"),
}


class Graph:
    """A growing graph with the value of each tensor. It offers what the moves of `splice.testing.random_graph` need."""

    def __init__(self, rng):
        self.rng, self.lines = rng, []
        self.feeds, self.weights, self.made = {}, {}, {}
        self.values = {}
        """The float32 feeds and results."""
        self.exact = set()

    def pick(self, options):
        return options[int(self.rng.integers(len(options)))]

    def chance(self, probability):
        return self.rng.random() < probability

    def usually(self, usual, *near_misses):
        return self.pick(near_misses) if self.chance(0.12) else usual

    def optional(self, name):
        """An optional input, given half of the time."""
        return self.pick([[], [name]])

    def array(self, name):
        return next(each[name] for each in (self.made, self.feeds, self.weights) if name in each)

    def feed(self, array):
        name, array = f"x{len(self.feeds)}", np.asarray(array)
        self.feeds[name] = array
        self.exact.add(name)
        if array.dtype == np.float32:
            self.values[name] = array
        return name

    def constant(self, array):
        name = f"w{len(self.weights)}"
        self.weights[name] = np.asarray(array)
        self.exact.add(name)
        return name

    def normal(self, *shape, scale=1):
        return np.asarray(self.rng.standard_normal(shape) * scale, np.float32)

    def weight(self, *shape, scale=1):
        """A random weight. Now and then it is fed, which no kernel may mistake for a constant."""
        array = self.normal(*shape, scale=scale)
        return self.feed(array) if self.chance(0.04) else self.constant(array)

    def number(self, value):
        return self.constant(np.full(self.usually((), (1,), (1, 1, 1, 1, 1)), value, np.float32))

    def ints(self, *values):
        return self.constant(np.array(values, np.int64))

    def either_way(self, op, a, b):
        return self.add(op, *((a, b) if self.chance(0.6) else (b, a)))

    def add(self, op, *inputs):
        return self.add_many(1, op, *inputs)[0]

    def add_many(self, count, op, *inputs, captures=()):
        names = [f"v{len(self.made) + i}" for i in range(count)]
        written = ", ".join(each or '""' for each in inputs)
        line = f"{', '.join(names)} = {op}({written})"
        feeds = {str(each): self.array(each) for each in (*inputs, *captures) if each}
        if captures or op.startswith(
            ("com.microsoft.", "ai.onnx.ml.")
        ):  # Only a session runs subgraphs and function bodies.
            (results,) = reference(from_text(line, feeds, names, {}, False), [feeds])
        else:
            results = _evaluate(line, feeds)
        for result in results:
            if result.size > MAX_ELEMENTS or (result.dtype.kind == "f" and not (np.abs(result) < 1e4).all()):
                raise InvalidArgument("A result is too large.")
        self.lines.append(line)
        for name, result in zip(names, results, strict=True):
            self.made[name] = result
            if result.dtype == np.float32:
                self.values[name] = result
            if result.dtype.kind != "f" or (op.partition("<")[0] in EXACT and self.exact.issuperset(feeds)):
                self.exact.add(name)
        return names


def _evaluate(line, feeds):
    """The results of one node, found without a session, which would take five times as long."""
    node, ctx = ir.serde.deserialize_node(onnx.parser.parse_node(line)), GraphContext(1, False, 0, False, {"": OPSET})
    inputs = list(dict.fromkeys(filter(None, node.inputs)))
    kernel = NumpyProvider().compile(splice.Partition("numpy", [node], inputs, node.outputs), ctx)
    return kernel([feeds[value.name] for value in inputs])
