"""Lower a whole partition for one set of input shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice import Unsupported
from splice.errors import InvalidArgument
from splice_fused.lower.builder import HALVES, Builder, computing_type
from splice_fused.lower.qdq import IN_INTEGERS
from splice_fused.lower.recipe import Call, Recipe
from splice_fused.lower.values import Values
from splice_fused.primitives import Flow, Reshape, Tensor
from splice_fused.sizes import EXTENT, Size, Trace

_MAX_AXES = 64  # numpy's limit.


def lower(
    recipe: Recipe,
    trace: Trace,
    shapes: Sequence[tuple[int, ...]],
    feeds: Sequence[NDArray[Any] | None],
    byte_products: str,
    fusing: bool,
    shared: Sequence[tuple[int, int]] = (),
) -> Flow:
    """The recipe as primitives. Their sizes are written in terms of `feeds`, the arrays of the recipe's inputs."""
    named: dict[tuple[str, int], Size] = {}
    inputs = []
    for i, (port, shape) in enumerate(zip(recipe.inputs, shapes, strict=True)):
        dims = port.dims if port.dims is not None and len(port.dims) == len(shape) else [None] * len(shape)
        sizes: list[Size] = []
        for axis, (dim, extent) in enumerate(zip(dims, shape, strict=True)):
            size = trace.atom(EXTENT, (i, axis), extent)
            alike = named.setdefault((dim, extent), size) if isinstance(dim, str) else dim
            sizes.append(alike if alike is not None and size == alike else size)
        inputs.append(Tensor(tuple(sizes), "uint16" if port.dtype in HALVES else computing_type(port.dtype)))

    values = Values(trace, {tensor: (i, feeds[i]) for i, tensor in enumerate(inputs)})
    b = Builder(values, byte_products, fusing)
    b.overwritable = {inputs[i] for i, _ in shared}
    widened = [_converted(b, x, "from", port.dtype, "float32") for port, x in zip(recipe.inputs, inputs, strict=True)]
    outputs: list[Tensor] = []
    for output, result in zip(recipe.outputs, lower_calls(b, recipe, widened), strict=True):
        tensor = _converted(b, result, "to", output.dtype, "uint16")
        if tensor in outputs:  # Each output has memory of its own.
            tensor = b.add(Reshape([tensor], Tensor(tensor.shape, tensor.dtype)))
        outputs.append(tensor)
    flow = Flow(inputs, outputs, b.primitives, shared)
    flow.drop_dead()
    return flow


def lower_calls(b: Builder, recipe: Recipe, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Add the primitives of a partition or a branch, and give its results."""
    tensors = recipe.constants | {port.value: tensor for port, tensor in zip(recipe.inputs, inputs, strict=True)}
    b.dequantized.update(recipe.dequantized)
    for call in recipe.calls:
        b.node, b.version, b.kept, b.words = call.node, call.version, recipe.kept, recipe.words
        try:
            made = _lowered(b, call, [tensors[value] if value else None for value in call.inputs])
        except InvalidArgument as error:
            raise InvalidArgument(
                f"Cannot run node {call.node!r} ({call.op_type}): {str(error).rstrip('.')}. Check the input shapes."
            ) from None
        for value, tensor in zip(call.outputs, made if isinstance(made, list) else [made], strict=False):
            if tensor and len(tensor.shape) > _MAX_AXES:
                raise Unsupported(f"node {call.node!r} gives over {_MAX_AXES} axes")
            tensors[value] = tensor
    return [tensors[port.value] for port in recipe.outputs]


def _lowered(b: Builder, call: Call, inputs: Sequence[Tensor | None]) -> Any:
    in_integers = IN_INTEGERS.get(call.op_type) if b.fusing and b.dequantized else None
    return (in_integers and in_integers(b, *inputs, **call.attributes)) or call.function(b, *inputs, **call.attributes)


def _converted(b: Builder, tensor: Tensor, way: str, declared: np.dtype[Any] | None, dtype: str) -> Tensor:
    """The tensor on the other side of the partition's border, where a 16-bit float is a uint16."""
    if declared is None or declared not in HALVES:
        return tensor
    return b.map(tensor.load().apply(f"{way}_{declared.name}", dtype=dtype), tensor.shape)
