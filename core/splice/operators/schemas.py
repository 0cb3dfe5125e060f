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

from splice.contract import Context
from splice.errors import InvalidModel
from splice.operators.contrib import CONTRIB_SCHEMAS, ContribSchema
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
    """The opset that introduced this form of a standard operator. For any other, the opset of its domain."""
    inputs: tuple[ir.Value | None, ...]
    attributes: Mapping[str, Any]
    constants: Mapping[ir.Value, NDArray[Any]]
    """The values of those inputs that the node itself has as attributes."""


@lru_cache(maxsize=4096)
def find_schema(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    """The operator's schema in the given opset of its domain: the standard's, or Splice's own for any other.

    An operator that is newer than the opset gets its first form, because optimisers write LayerNormalization so.
    """
    if (domain, op_type) in CONTRIB_SCHEMAS:
        return CONTRIB_SCHEMAS[domain, op_type]
    with contextlib.suppress(TypeError):  # The opset does not fit in an int.
        if onnx.defs.has(op_type, domain):
            since = next(v for v in itertools.count(max(opset, 1)) if onnx.defs.has(op_type, v, domain))
            return onnx.defs.get_schema(op_type, since, domain)
    return None


@lru_cache(maxsize=4096)
def schema_defaults(domain: str, op_type: str, opset: int) -> Mapping[str, Any]:
    """The default of each attribute that has one."""
    schema = find_schema(domain, op_type, opset)
    return {
        name: _plain(ir.serde.deserialize_attribute(attribute.default_value))
        for name, attribute in (schema.attributes.items() if schema else ())
        if attribute.default_value.type
    }


class _OwnAttributes(dict[str, Any]):
    """The attributes that a node outside the standard sets. Indexing it by another name gives the schema's default.

    A provider that goes through them meets no name that it was not written for, however many a schema gains.
    """

    def __init__(self, defaults: Mapping[str, Any]) -> None:
        self._defaults = defaults

    def __missing__(self, name: str) -> Any:
        return self._defaults[name]


def form_of(node: ir.Node, opset: int) -> Form:
    schema = find_schema(node.domain, node.op_type, opset)
    defaults = schema_defaults(node.domain, node.op_type, opset)
    attributes = _OwnAttributes(defaults) if isinstance(schema, ContribSchema) else dict(defaults)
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
                value, array = _as_input(node, name, attributes.pop(name))
                inputs += [None] * (position + 1 - len(inputs))
                inputs[position] = value
                constants[value] = array
    while inputs and inputs[-1] is None:
        inputs.pop()
    since_version = opset if schema is None or isinstance(schema, ContribSchema) else schema.since_version
    return Form(since_version, tuple(inputs), attributes, constants)


def _as_input(node: ir.Node, name: str, setting: Any) -> tuple[ir.Value, NDArray[Any]]:
    """An attribute as a constant input. A float takes the type of the node's first input."""
    data_type = node.inputs[0].dtype if node.inputs[0] and node.inputs[0].dtype else ir.DataType.FLOAT
    dtype = data_type if isinstance(setting, float) else ir.DataType.INT64
    with np.errstate(over="ignore"):
        array = np.array([setting] if name == "k" else setting).astype(dtype.numpy())
    array.flags.writeable = False
    return ir.Value(name=f"{node.name}.{name}", type=ir.TensorType(dtype), shape=ir.Shape(array.shape)), array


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


def all_attributes(node: ir.Node, ctx: Context) -> dict[str, Any]:
    """`ctx.attributes`, with the defaults listed for an operator outside the standard too."""
    if is_standard(node):
        return dict(ctx.attributes(node))
    return {**schema_defaults(node.domain, node.op_type, ctx.since_version(node)), **ctx.attributes(node)}


def is_standard(node: ir.Node) -> bool:
    """Whether ONNX itself defines the node's operator."""
    return onnx.defs.has(node.op_type, node.domain)
