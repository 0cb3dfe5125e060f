"""Lower a whole partition for one set of input shapes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

import splice
from splice import Unsupported
from splice.errors import InvalidArgument
from splice_fused.lower.builder import Builder, Quantity, computing_type, constant
from splice_fused.lower.qdq import IN_INTEGERS
from splice_fused.lower.rules import table
from splice_fused.lower.values import Values
from splice_fused.primitives import Flow, Reshape, Tensor
from splice_fused.sizes import Size, Trace

_SMALL = 16
_MAX_AXES = 64  # numpy's limit.


@dataclass(frozen=True)
class Input:
    position: int
    """Its place among the partition's inputs."""
    value: ir.Value
    dtype: str
    dims: Sequence[int | str | None] | None
    """The inferred shape: a hint about which sizes vary and which are alike, and no promise."""


@dataclass(frozen=True)
class _Call:
    node: str
    op_type: str
    function: Callable[..., Any]
    version: int
    inputs: Sequence[ir.Value | None]
    attributes: Mapping[str, Any]
    outputs: Sequence[ir.Value]


@dataclass(frozen=True)
class Recipe:
    """All that lowering needs of a partition, gathered while the Context is at hand."""

    inputs: Sequence[Input]
    constants: Mapping[ir.Value, Tensor]
    dequantized: Mapping[Tensor, Quantity]
    """The integers behind some of the constants."""
    calls: Sequence[_Call]
    outputs: Sequence[ir.Value]
    output_types: Sequence[np.dtype[Any] | None]
    kept: dict[Hashable, Any] = field(default_factory=dict)


def recipe(partition: splice.Partition, ctx: splice.Context) -> Recipe:
    """The partition's recipe. Equal small constants become one, and then so do equal nodes."""
    calls, constants, dequantized = [], {}, {}
    first: dict[Hashable, Any] = {}
    alias: dict[ir.Value | None, ir.Value] = {}
    for node in partition.nodes:
        for value in filter(None, ctx.inputs(node)):
            if value not in constants and ctx.constant(value) is not None:
                array = ctx.bake(value, copy=False)
                constants[value] = constant(array)
                if (source := ctx.quantized(value)) and array.dtype == source.scale.dtype == np.float32:
                    zero = None if source.zero_point is None else constant(source.zero_point)
                    quantity = Quantity(constant(source.numbers), constant(source.scale), zero, source.axis)
                    dequantized[constants[value]] = quantity
                elif array.size <= _SMALL:
                    alias[value] = first.setdefault(_exactly(array), value)
        entry = table.find(node, ctx)
        operands = [alias.get(value, value) for value in ctx.inputs(node)]
        attributes, version = entry.attributes(node, ctx), ctx.since_version(node)
        call = _Call(str(node.name), node.op_type, entry.function, version, operands, attributes, node.outputs)
        twin = call
        if entry.traits.pure:
            settings = [(name, _exactly(setting)) for name, setting in attributes.items()]
            twin = first.setdefault((id(entry), version, *operands, len(node.outputs), *settings), call)
        alias.update(zip(call.outputs, twin.outputs, strict=True))
        if twin is call:
            calls.append(call)
    inputs = []
    for position, value in enumerate(partition.inputs):
        if value not in constants:
            assert value.dtype
            dims = None if value.shape is None else [d if isinstance(d, int) else d.value for d in value.shape]
            inputs.append(Input(position, value, value.dtype.numpy().name, dims))
    types = [value.dtype.numpy() if value.dtype else None for value in partition.outputs]
    return Recipe(inputs, constants, dequantized, calls, [alias[value] for value in partition.outputs], types)


def _exactly(setting: Any) -> Hashable:
    return (setting.dtype, setting.shape, setting.tobytes()) if isinstance(setting, np.ndarray) else repr(setting)


def lower(
    recipe: Recipe,
    trace: Trace,
    shapes: Sequence[tuple[int, ...]],
    feeds: Sequence[NDArray[Any] | None],
    byte_products: str,
    fusing: bool,
) -> Flow:
    """The recipe as primitives. Their sizes are written in terms of `feeds`, the arrays of the recipe's inputs."""
    named: dict[tuple[str, int], Size] = {}
    inputs = []
    for i, (port, shape) in enumerate(zip(recipe.inputs, shapes, strict=True)):
        dims = port.dims if port.dims is not None and len(port.dims) == len(shape) else [None] * len(shape)
        sizes: list[Size] = []
        for axis, (dim, extent) in enumerate(zip(dims, shape, strict=True)):
            size = trace.atom(f"feeds[{i}].shape[{axis}]", (), extent)
            alike = named.setdefault((dim, extent), size) if isinstance(dim, str) else dim
            sizes.append(alike if alike is not None and size == alike else size)
        inputs.append(Tensor(tuple(sizes), computing_type(np.dtype(port.dtype))))

    b = Builder(Values(trace, {tensor: (i, feeds[i]) for i, tensor in enumerate(inputs)}), recipe.kept, byte_products)
    tensors = {**recipe.constants, **{port.value: tensor for port, tensor in zip(recipe.inputs, inputs, strict=True)}}
    b.dequantized.update(recipe.dequantized)
    for call in recipe.calls:
        b.node, b.version = call.node, call.version
        try:
            made = _lowered(b, call, [value and tensors[value] for value in call.inputs], fusing)
        except InvalidArgument as error:
            raise InvalidArgument(
                f"Cannot run node {call.node!r} ({call.op_type}): {str(error).rstrip('.')}. Check the input shapes."
            ) from None
        for value, tensor in zip(call.outputs, made if isinstance(made, list) else [made], strict=False):
            if tensor and len(tensor.shape) > _MAX_AXES:
                raise Unsupported(f"node {call.node!r} gives over {_MAX_AXES} axes")
            tensors[value] = tensor
    outputs: list[Tensor] = []
    for tensor in (tensors[value] for value in recipe.outputs):  # Each output has memory of its own.
        outputs.append(b.add(Reshape([tensor], Tensor(tensor.shape, tensor.dtype))) if tensor in outputs else tensor)
    flow = Flow(inputs, outputs, b.primitives)
    flow.drop_dead()
    return flow


def _lowered(b: Builder, call: _Call, inputs: Sequence[Tensor | None], fusing: bool) -> Any:
    in_integers = IN_INTEGERS.get(call.op_type) if fusing and b.dequantized else None
    return (in_integers and in_integers(b, *inputs, **call.attributes)) or call.function(b, *inputs, **call.attributes)
