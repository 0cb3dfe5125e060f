"""Lower a whole partition for one set of input shapes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

import splice
from splice import Unsupported
from splice.errors import InvalidArgument
from splice_fused.lower.builder import Builder, computing_type, constant
from splice_fused.lower.rules import RULES, Rule
from splice_fused.lower.values import Values
from splice_fused.primitives import Flow, Reshape, Tensor
from splice_fused.sizes import Size, Trace

_SMALL = 16
_MAX_AXES = 64  # numpy's limit.


@dataclass(frozen=True)
class Input:
    position: int
    """Among the partition's inputs."""
    value: ir.Value
    dtype: str
    dims: Sequence[int | str | None] | None
    """As inferred: a hint about which sizes vary and which are alike, and no promise."""


@dataclass(frozen=True)
class _Call:
    node: str
    op_type: str
    rule: Rule
    version: int
    inputs: Sequence[ir.Value | None]
    attributes: Mapping[str, Any]
    outputs: Sequence[ir.Value]


@dataclass(frozen=True)
class Recipe:
    """All that lowering needs of a partition, gathered while the Context is at hand."""

    inputs: Sequence[Input]
    constants: Mapping[ir.Value, Tensor]
    calls: Sequence[_Call]
    outputs: Sequence[ir.Value]
    output_types: Sequence[np.dtype[Any] | None]
    kept: dict[Hashable, Any] = field(default_factory=dict)


def recipe(partition: splice.Partition, ctx: splice.Context) -> Recipe:
    """Equal small constants become one, and then so do equal nodes."""
    calls, constants = [], {}
    first: dict[Hashable, Any] = {}
    alias: dict[ir.Value | None, ir.Value] = {}
    for node in partition.nodes:
        rule, attributes = RULES[node.domain, node.op_type], dict(ctx.attributes(node))
        if rule.keywords is not None:
            attributes.setdefault("num_outputs", len(node.outputs))
            attributes = {name: value for name, value in attributes.items() if name in rule.keywords}
        label = str(node.name)
        for value in filter(None, ctx.inputs(node)):
            if value not in constants and ctx.constant(value) is not None:
                constants[value] = constant(array := ctx.bake(value, copy=False))
                if array.size <= _SMALL:
                    alias[value] = first.setdefault((array.dtype, array.shape, array.tobytes()), value)
        call = _Call(
            label,
            node.op_type,
            rule,
            ctx.since_version(node),
            [alias.get(v, v) for v in ctx.inputs(node)],
            attributes,
            node.outputs,
        )
        settings = [(name, _exactly(setting)) for name, setting in attributes.items()]
        twin = (
            first.setdefault((id(rule), call.version, *call.inputs, len(call.outputs), *settings), call)
            if rule.pure
            else call
        )
        alias.update(zip(call.outputs, twin.outputs, strict=True))
        calls += [call] * (twin is call)
    inputs = []
    for position, value in enumerate(partition.inputs):
        if value not in constants:
            assert value.dtype
            dims = None if value.shape is None else [d if isinstance(d, int) else d.value for d in value.shape]
            inputs.append(Input(position, value, value.dtype.numpy().name, dims))
    types = [value.dtype.numpy() if value.dtype else None for value in partition.outputs]
    return Recipe(inputs, constants, calls, [alias[value] for value in partition.outputs], types)


def _exactly(setting: Any) -> Hashable:
    return (setting.dtype, setting.shape, setting.tobytes()) if isinstance(setting, np.ndarray) else repr(setting)


def lower(
    recipe: Recipe,
    trace: Trace,
    shapes: Sequence[tuple[int, ...]],
    feeds: Sequence[NDArray[Any] | None],
    byte_products: str,
) -> Flow:
    """The sizes in the result are written in terms of `feeds`, which lists the arrays of the recipe's inputs."""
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
    for call in recipe.calls:
        b.node, b.version = call.node, call.version
        try:
            made = call.rule.function(b, *(value and tensors[value] for value in call.inputs), **call.attributes)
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
