"""Constant folding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from splice.contract import Claim, Partition, Quantized
from splice.errors import InvalidArgument, Unsupported
from splice.operators.random import RANDOM
from splice.prepare.draft import Draft
from splice.prepare.order import bodies, reads
from splice.runtime.mapped import reading
from splice.runtime.members import Member, blaming

MAX_GROWTH = 1 << 18  # Elements that folding one node may add to the model: 1 MiB of float32.
_UNPACKED = 2  # Elements that it may make of each that it reads, besides: a byte holds two weights of 4 bits.
MAX_TOTAL = 1 << 26  # Elements that all folding may make, besides those below.
MAX_WEIGHT_COPIES = 8  # Times that it may make as many elements as the weights have.


class Folder:
    """Folds the nodes of one graph. What is over its limits is left for the run."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._room: float = MAX_TOTAL + MAX_WEIGHT_COPIES * sum(array.size for array in draft.ctx.constants.values())

    def fold(self, node: ir.Node) -> None:
        """Make the node's outputs constants, if they are the same in every run and not much larger than its inputs."""
        member = self._draft.folder
        if member is None or node.domain or node.op_type in RANDOM or any(True for _ in bodies(node)):
            return
        arrays = self._known_inputs(node)
        if arrays is None or not self._take_room(node, arrays):
            return
        results = self._compute(member, node, arrays)
        if results is not None and all(isinstance(result, np.ndarray) for result in results):
            for value, array in zip(node.outputs, results, strict=True):
                self._draft.make_constant(value, array)
            if node.op_type == "DequantizeLinear":
                self._keep_integers(node)

    def _keep_integers(self, node: ir.Node) -> None:
        """Note what a folded DequantizeLinear read, for providers that compute in integers."""
        ctx = self._draft.ctx
        numbers, scale, *zero = (ctx.constants[value] for value in node.inputs if value)
        attributes = ctx.attributes(node)
        if not attributes.get("block_size"):
            zero_point = zero[0] if zero else None
            ctx.dequantized[node.outputs[0]] = Quantized(numbers, scale, zero_point, attributes.get("axis", 1))

    def _known_inputs(self, node: ir.Node) -> list[NDArray[Any]] | None:
        inputs = reads(node)
        # A feed is checked against its declared shape, so that shape is a fact where an inferred one is not.
        if node.op_type in ("Shape", "Size") and not self._draft.is_body and inputs[0].is_graph_input():
            shape = _static_shape(inputs[0])
            if shape and _is_possible(shape):
                return [np.broadcast_to(False, shape)]
        constants = self._draft.ctx.constants
        return [constants[value] for value in inputs] if all(value in constants for value in inputs) else None

    def _take_room(self, node: ir.Node, arrays: Sequence[NDArray[Any]]) -> bool:
        """Whether the results are within the limits. If they are, they count from now on."""
        if node.op_type == "Constant":
            return True
        shapes = [_static_shape(value) for value in node.outputs]
        made = sum(math.inf if shape is None else math.prod(shape) for shape in shapes)
        if made > min(_UNPACKED * sum(array.size for array in arrays) + MAX_GROWTH, self._room):
            return False
        self._room -= made
        return True

    def _compute(self, member: Member, node: ir.Node, arrays: Sequence[NDArray[Any]]) -> Sequence[Any] | None:
        """The node's outputs. None leaves it for the run, which reports the fault if no other provider does better."""
        ctx, inputs = self._draft.ctx.for_partition(), reads(node)
        try:
            with blaming(member.name, "folding", [node.name]), ExitStack() as stack:
                claims = [claim for claim in member.provider.claim([node], ctx) if isinstance(claim, Claim)]
                if not any(claim.nodes for claim in claims):
                    return None
                kernel = member.provider.compile(Partition(member.name, [node], inputs, node.outputs, claims), ctx)
                for array in arrays:
                    stack.enter_context(reading(array))
                with member.turn or nullcontext():
                    return kernel([None if value in ctx.baked else x for value, x in zip(inputs, arrays, strict=True)])
        except (Unsupported, InvalidArgument):
            return None


def _is_possible(shape: tuple[int, ...]) -> bool:
    """Whether numpy can have an array of that shape."""
    return len(shape) <= 64 and math.prod(filter(None, shape)) < 2**62


def _static_shape(value: ir.Value) -> tuple[int, ...] | None:
    return value.shape.numpy() if value.shape is not None and value.shape.is_static() else None
