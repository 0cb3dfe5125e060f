"""Constant folding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from splice.contract import Claim, Partition, Provider
from splice.errors import InvalidArgument, Unsupported
from splice.prepare.context import GraphContext
from splice.prepare.order import bodies, reads
from splice.runtime.mapped import reading

MAX_GROWTH = 1 << 18  # Elements that folding one node may add to the model: 1 MiB of float32.
MAX_TOTAL, PASSES = 1 << 26, 8  # All folding may make this many elements, and this many times the weights.

_SHAPE_KEEPING = {"Cast", "Exp", "Neg", "Relu", "ScatterElements", "ScatterND", "Sigmoid", "Softmax", "Sqrt", "Tanh"}
RANDOM = {"Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform",
           "RandomUniformLike"}  # fmt: skip


class Folder:
    """Folds the nodes of one graph. What is over its limits is left for the run."""

    def __init__(self, ctx: GraphContext, evaluator: Provider, checked: bool) -> None:
        self._ctx, self._evaluator, self._checked = ctx, evaluator, checked
        self._room: float = MAX_TOTAL + PASSES * sum(array.size for array in ctx.constants.values())

    def fold(self, node: ir.Node) -> Sequence[NDArray[Any]] | None:
        """The node's outputs, if they are the same in every run and not much larger than its inputs."""
        ctx, evaluator = self._ctx, self._evaluator
        if node.domain or node.op_type in RANDOM or any(True for _ in bodies(node)):
            return None
        inputs = reads(node)
        arrays = [ctx.constant(value) for value in inputs]
        # A feed is checked against its declared shape, so that shape is a fact where an inferred one is not.
        measures_feed = self._checked and node.op_type in ("Shape", "Size") and inputs[0].is_graph_input()
        if measures_feed and (shape := _static_shape(inputs[0])) and _is_possible(shape):
            arrays = [np.broadcast_to(False, shape)]
        if any(array is None for array in arrays):
            return None
        shapes = [_static_shape(value) for value in node.outputs]
        if node.op_type != "Constant":
            growth = sum(math.inf if shape is None else math.prod(shape) for shape in shapes)
            if growth > min(sum(np.size(array) for array in arrays if array is not None) + MAX_GROWTH, self._room):
                return None
            self._room -= growth
        claims = [claim for claim in evaluator.claim([node], ctx) if isinstance(claim, Claim)]
        if not claims:
            return None
        try:
            kernel = evaluator.compile(Partition("", [node], inputs, node.outputs, claims), ctx.for_partition())
            with ExitStack() as stack:
                for array in arrays:
                    stack.enter_context(reading(np.asarray(array)))
                results = kernel(arrays)
        except (Unsupported, InvalidArgument):  # Left for the run, which reports it if no other provider does better.
            return None
        return results if all(isinstance(result, np.ndarray) for result in results) else None


def measure_earliest(node: ir.Node) -> None:
    """Let a Shape read the first tensor that is bound to have that shape, so that it waits for less."""
    while not node.domain and node.op_type == "Shape" and len(node.inputs) == 1 and (value := node.inputs[0]):
        maker = value.producer()
        if maker is None or maker.domain or maker.op_type not in _SHAPE_KEEPING or value.const_value is not None:
            return
        node.replace_input_with(0, maker.inputs[0])


def _is_possible(shape: tuple[int, ...]) -> bool:
    return len(shape) <= 64 and math.prod(filter(None, shape)) < 2**62


def _static_shape(value: ir.Value) -> tuple[int, ...] | None:
    return value.shape.numpy() if value.shape is not None and value.shape.is_static() else None
