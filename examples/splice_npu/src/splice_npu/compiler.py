"""Choose the nodes that the chip can run, and turn them into its programs."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import Any

from onnx_ir import DataType, Node, Value

import splice
from splice_npu.chip import Program

IN_INTEGERS = {"Add", "Conv", "Gemm", "MatMul", "MaxPool"}
IN_FLOATS = {*IN_INTEGERS, "Mul", "Relu"}
BYTES = (DataType.INT8, DataType.UINT8)
FIXED_ATTRIBUTES = {"alpha": 1, "beta": 1, "transA": 0, "group": 1, "ceil_mode": 0, "broadcast": 0}
SECONDS_PER_INSTRUCTION = 0.002  # A real compiler is far slower.


def claim(free: Sequence[Node], ctx: splice.Context) -> Iterator[splice.Claim | splice.Decline]:
    """Quantised groups first, and then single nodes of floats. The core offers only nodes whose shapes are fixed."""
    taken: set[Node] = set()
    for group in splice.find_quantized_groups(IN_INTEGERS, free, ctx):
        if not _objection(group.node, ctx) and _fits_integer_unit(group, ctx):
            taken.update(group.nodes)
            yield splice.Claim(group.nodes, "int8", data=group)
    for node in free:
        if node not in taken:
            reason = _objection(node, ctx)
            if not reason and any(v and v.dtype not in (DataType.FLOAT, DataType.FLOAT16) for v in node.inputs):
                reason = "outside a quantised group the chip has only float16"
            yield splice.Decline(node, reason) if reason else splice.Claim([node], data=node)


def compile_program(partition: splice.Partition, ctx: splice.Context) -> Program:
    """One instruction for each claim. Weights stay inputs, so the core uploads each once for all shapes."""
    registers = {value: i for i, value in enumerate(partition.inputs)}
    instructions = []
    for each in partition.claims:
        group = each.data if isinstance(each.data, splice.QuantizedGroup) else None
        node = group.node if group else each.data
        instruction = {"operator": node.op_type, "settings": _settings(node, ctx)}
        if group:
            operands = [found for found in group.inputs if found]
            sources, result = [found.numbers for found in operands], group.output.numbers
            instruction |= {"scaling": list(map(_scaling, [*operands, group.output])), "relu": bool(group.activation)}
        else:
            sources, result = [value for value in node.inputs if value], node.outputs[0]
        instructions.append(instruction | {"sources": [registers[value] for value in sources]})
        registers[result] = len(registers)
    time.sleep(SECONDS_PER_INSTRUCTION * len(instructions))
    results = [(registers[value], _shape(value), value.dtype and value.dtype.numpy()) for value in partition.outputs]
    return {"instructions": instructions, "results": results}


def _objection(node: Node, ctx: splice.Context) -> str | None:
    if node.domain or node.op_type not in IN_FLOATS or len(node.outputs) > 1:
        return "the chip has no such instruction"
    if any(0 in _shape(value) for value in (*node.inputs, *node.outputs) if value):
        return "the chip has no empty tensors"
    attributes = ctx.attributes(node)
    others = [name for name, only in FIXED_ATTRIBUTES.items() if attributes.get(name, only) != only]
    return f"the chip has only {others[0]} = {FIXED_ATTRIBUTES[others[0]]}" if others else None


def _fits_integer_unit(group: splice.QuantizedGroup, ctx: splice.Context) -> bool:
    """All operands are bytes, but for a bias. A product's weights may have a scale for each output channel."""
    node, operands = group.node, [found for found in group.inputs if found]
    if len(operands) < sum(value is not None for value in node.inputs):
        return False
    if any(found.numbers.dtype not in BYTES for found in (*operands[:2], group.output)):
        return False
    if node.op_type not in ("Conv", "Gemm", "MatMul"):
        return True
    rank = len(_shape(operands[1].numbers))
    channels = 0 if node.op_type == "Conv" or ctx.attributes(node).get("transB") else rank - 1
    return rank > 1 and operands[0].axis is None and operands[1].axis in (None, channels)


def _settings(node: Node, ctx: splice.Context) -> dict[str, Any]:
    attributes = ctx.attributes(node)
    if node.op_type in ("Conv", "MaxPool"):
        image, *weights = (_shape(value) for value in node.inputs if value)
        axes = splice.window_axes(image[2:], weights[0][2:] if weights else attributes["kernel_shape"], attributes)
        return {"axes": list(map(astuple, axes))}
    return {"transposed": bool(attributes["transB"])} if node.op_type == "Gemm" else {}


def _scaling(value: splice.QuantizedValue) -> tuple[Any, Any]:
    """The scale and the zero point, shaped to meet the tensor's axes."""
    ones = () if value.axis is None else (1,) * (len(_shape(value.numbers)) - value.axis - 1)
    return value.scale.reshape(value.scale.shape + ones), value.zero_point.reshape(value.scale.shape + ones)


def _shape(value: Value) -> tuple[int, ...]:
    assert value.shape is not None
    return value.shape.numpy()
