"""All that lowering needs of a partition, gathered while the Context is at hand."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

import splice
from splice_fused.lower.builder import Quantity, constant
from splice_fused.lower.rules import branches, table
from splice_fused.primitives import Tensor

_SMALL = 16


@dataclass(frozen=True)
class Input:
    position: int
    """Its place among the partition's inputs."""
    value: ir.Value
    dtype: np.dtype[Any]
    dims: Sequence[int | str | None] | None
    """The inferred shape: a hint about which sizes vary and which are alike, and no promise."""


@dataclass(frozen=True)
class Output:
    value: ir.Value
    dtype: np.dtype[Any] | None
    finish: Callable[[NDArray[Any]], Any] | None
    """Makes the result of what native code gives, for an operator that needs Python for that."""


@dataclass(frozen=True)
class Call:
    node: str
    op_type: str
    function: Callable[..., Any]
    version: int
    inputs: Sequence[ir.Value | None]
    attributes: Mapping[str, Any]
    outputs: Sequence[ir.Value]


@dataclass
class Recipe:
    """A partition's nodes as calls of their rules."""

    inputs: list[Input] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    constants: dict[ir.Value, Tensor] = field(default_factory=dict)
    dequantized: dict[Tensor, Quantity] = field(default_factory=dict)
    """The integers behind some of the constants."""
    words: dict[str, int] = field(default_factory=dict)
    """The number that stands for each string of the constants and the attributes. Any other string has a higher one."""
    kept: dict[Hashable, Any] = field(default_factory=dict)

    def numbered(self, words: Iterable[str]) -> list[int]:
        return [self.words.setdefault(word, len(self.words)) for word in words]


def recipe(partition: splice.Partition, ctx: splice.Context) -> Recipe:
    """The partition's recipe. Equal small constants become one, and then so do equal nodes."""
    made, finishes = Recipe(), {}
    first: dict[Hashable, Any] = {}
    alias: dict[ir.Value | None, ir.Value] = {}
    for node in partition.nodes:
        inputs = ctx.inputs(node)
        for value in filter(None, inputs):
            if value not in made.constants and ctx.constant(value) is not None:
                tensor = _add_constant(made, value, ctx)
                if tensor not in made.dequantized and np.size(tensor.constant) <= _SMALL:  # type: ignore[arg-type]
                    alias[value] = first.setdefault(_exactly(tensor.constant), value)
        entry, operands = table.find(node, ctx), [alias.get(value, value) for value in inputs]
        attributes = entry.attributes(node, ctx, reads_text=bool(inputs[0] and inputs[0].dtype == ir.DataType.STRING))
        for name, setting in attributes.items():
            if entry.traits.text and name.endswith(("_string", "_strings")):
                made.numbered([setting] if isinstance(setting, str) else setting)
        for name, branch in branches(node, ctx).items():
            graph = branch.graph
            whole = splice.Partition(partition.provider, graph.nodes, graph.inputs, graph.outputs)
            attributes[name] = inner = recipe(whole, branch.context)
            operands += [alias.get(value, value) for value in (branch.captures[port.value] for port in inner.inputs)]
        if entry.traits.finish:
            finishes[node.outputs[0]] = entry.traits.finish(attributes)
        version = ctx.since_version(node)
        twin = call = Call(str(node.name), node.op_type, entry.function, version, operands, attributes, node.outputs)
        if entry.traits.pure:
            settings = [(name, _exactly(setting)) for name, setting in attributes.items()]
            twin = first.setdefault((id(entry), version, *operands, len(node.outputs), *settings), call)
        alias.update(zip(call.outputs, twin.outputs, strict=True))
        if twin is call:
            made.calls.append(call)
    # An If's inputs include what only dead nodes of a branch read.
    read = {*partition.outputs, *(value for call in made.calls for value in call.inputs)}
    for position, value in enumerate(partition.inputs):
        if ctx.constant(value) is not None:
            ctx.bake(value, copy=False)
            if value in read and value not in made.constants:  # A branch gives it as it is.
                _add_constant(made, value, ctx)
        elif value in read:
            assert value.dtype
            dims = None if value.shape is None else [d if isinstance(d, int) else d.value for d in value.shape]
            made.inputs.append(Input(position, value, value.dtype.numpy(), dims))
    for value in partition.outputs:
        dtype = value.dtype.numpy() if value.dtype else None
        made.outputs.append(Output(alias.get(value, value), dtype, finishes.get(value)))
    return made


def _add_constant(made: Recipe, value: ir.Value, ctx: splice.Context) -> Tensor:
    array = ctx.bake(value, copy=False)
    if array.dtype.kind in "OU":
        array = np.array(made.numbered(array.flat), np.int64).reshape(array.shape)
    made.constants[value] = tensor = constant(array)
    if (source := ctx.quantized(value)) and array.dtype == source.scale.dtype == np.float32:
        zero = None if source.zero_point is None else constant(source.zero_point)
        made.dequantized[tensor] = Quantity(constant(source.numbers), constant(source.scale), zero, source.axis)
    return tensor


def _exactly(setting: Any) -> Hashable:
    return (setting.dtype, setting.shape, setting.tobytes()) if isinstance(setting, np.ndarray) else repr(setting)
