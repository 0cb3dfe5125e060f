"""Schemas, and the differences between opsets that no provider should have to know."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from splice.errors import InvalidModel
from splice.system.wording import node_text

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")

# Attributes that a later opset turned into inputs, by the position that they took.
NOW_INPUTS: dict[str, dict[str, int]] = {
    "Clip": {"min": 1, "max": 2},
    "DFT": {"axis": 2},
    "Dropout": {"ratio": 1},
    "Pad": {"pads": 1, "paddings": 1, "value": 2},
    "Reshape": {"shape": 1},
    "Slice": {"starts": 1, "ends": 2, "axes": 3},
    "Split": {"split": 1},
    "Squeeze": {"axes": 1},
    "TopK": {"k": 1},
    "Unsqueeze": {"axes": 1},
    **{f"Reduce{kind}": {"axes": 1} for kind in _REDUCTIONS},
}


@dataclass(frozen=True)
class Form:
    """A node as the newest opset would spell it."""

    since_version: int
    inputs: tuple[ir.Value | None, ...]
    attributes: Mapping[str, Any]
    constants: Mapping[ir.Value, NDArray[Any]]
    """The inputs that stand for attributes."""


@lru_cache(maxsize=4096)
def find_schema(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    """For an operator that is newer than the opset, its first form: optimisers write LayerNormalization so."""
    with contextlib.suppress(TypeError):  # The opset does not fit in an int.
        if onnx.defs.has(op_type, domain):
            since = next(v for v in itertools.count(max(opset, 1)) if onnx.defs.has(op_type, v, domain))
            return onnx.defs.get_schema(op_type, since, domain)
    return None


@lru_cache(maxsize=4096)
def schema_defaults(domain: str, op_type: str, opset: int) -> Mapping[str, Any]:
    schema = find_schema(domain, op_type, opset)
    return {
        name: _plain(ir.serde.deserialize_attribute(attribute.default_value))
        for name, attribute in (schema.attributes.items() if schema else ())
        if attribute.default_value.type
    }


def form_of(node: ir.Node, opset: int) -> Form:
    schema = find_schema(node.domain, node.op_type, opset)
    attributes = dict(schema_defaults(node.domain, node.op_type, opset))
    try:
        attributes.update((name, _plain(attribute)) for name, attribute in node.attributes.items())
    except (ValueError, TypeError, KeyError, AssertionError) as error:  # onnx-ir asserts what a tensor holds.
        raise InvalidModel(f"An attribute of {node_text(node)} is malformed: {error}.") from None
    inputs = list(node.inputs)
    constants = {}
    if not node.domain:
        attributes.pop("consumed_inputs", None)  # Opset 1's hint for working in place.
        for name, position in NOW_INPUTS.get(node.op_type, {}).items():
            if name in attributes:
                setting = attributes.pop(name)
                data = inputs[0].dtype if inputs[0] and inputs[0].dtype else ir.DataType.FLOAT
                dtype = data if isinstance(setting, float) else ir.DataType.INT64
                with np.errstate(over="ignore"):
                    array = np.array([setting] if name == "k" else setting).astype(dtype.numpy())
                array.flags.writeable = False
                value = ir.Value(name=f"{node.name}.{name}", type=ir.TensorType(dtype), shape=ir.Shape(array.shape))
                inputs += [None] * (position + 1 - len(inputs))
                inputs[position], constants[value] = value, array
    while inputs and inputs[-1] is None:
        inputs.pop()
    return Form(schema.since_version if schema else opset, tuple(inputs), attributes, constants)


def _plain(attribute: ir.Attr) -> Any:
    if attribute.type == ir.AttributeType.TENSOR:
        array = attribute.value.numpy()
        if attribute.value.dtype == ir.DataType.STRING:
            array = np.array([text.decode() for text in attribute.value.string_data()], object).reshape(array.shape)
        array.flags.writeable = False
        return array
    if attribute.type == ir.AttributeType.TENSORS:
        return [tensor.numpy() for tensor in attribute.value]
    return list(attribute.value) if isinstance(attribute.value, tuple | list) else attribute.value
