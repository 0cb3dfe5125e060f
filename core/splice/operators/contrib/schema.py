"""The schema of an operator that is not in the standard."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from splice.operators.contrib.builder import Builder, NoBody, Term

MICROSOFT = "com.microsoft"

INT, INTS = ir.AttributeType.INT, ir.AttributeType.INTS
FLOAT, FLOATS = ir.AttributeType.FLOAT, ir.AttributeType.FLOATS
STRING, STRINGS = ir.AttributeType.STRING, ir.AttributeType.STRINGS

ALL_FLOATS = "float16 bfloat16 float double"
FLOATS_TO_32 = "float16 bfloat16 float"
BYTES = "int8 uint8"

_Option = OpSchema.FormalParameterOption
_MARKS = {"?": _Option.Optional, "*": _Option.Variadic}
_WHOLE_NUMBERS = {FLOAT: INT, FLOATS: INTS}


@dataclass(frozen=True)
class _Parameter:
    name: str
    option: OpSchema.FormalParameterOption
    type_name: str


class ContribSchema(OpSchema):
    """An onnx schema that is in no registry, with its type inference and function body written in Python.

    It refuses less than a standard schema does, because onnxruntime adds inputs, attributes and types to its operators
    without a new version. A node that has such a thing is valid, and providers that do not know it decline the node.
    """

    def __init__(
        self,
        name: str,
        doc: str,
        *,
        domain: str = MICROSOFT,
        inputs: str,
        outputs: str,
        types: Mapping[str, str],
        attributes: Mapping[str, Any] | None = None,
        required: Sequence[str] = (),
        positive: Sequence[str] = (),
        fixed_inputs: bool = False,
        any_attributes: bool = False,
        output_type: Callable[[ir.Node], ir.DataType | None] | None = None,
        body: Callable[..., Term | Sequence[Term | None]] | None = None,
    ) -> None:
        """
        inputs, outputs: "X: T, bias?: T, rest*: float", where ? marks an optional one and * any number.
        types: the element types that each type variable allows, parted by spaces. One that is not a
            tensor's is written in full, as in `sparse_tensor(float)`.
        attributes: each one's default, or its type if it has none.
        required: the attributes that a node must set.
        positive: those that it must set, to 1 or more.
        fixed_inputs: a further input makes the node invalid.
        any_attributes: further attributes belong to the operator.
        output_type: the first output's type, where no input shares its type variable.
        body: takes a `Builder`, the inputs as terms, and the attributes by keyword. It returns the outputs, which are
            then cast to their types, so it may compute in a wider one.
        """
        self._inputs, self._outputs = _parameters(inputs), _parameters(outputs)
        self._allowed = {variable: allowed.split() for variable, allowed in types.items()}
        self._required, self._positive = required, positive
        self._fixed_inputs, self._any_attributes = fixed_inputs, any_attributes
        self._output_type, self._body = output_type, body
        declared: list[Any] = [
            _attribute(key, each, key in (*required, *positive)) for key, each in (attributes or {}).items()
        ]
        self._attribute_types = {attribute.name: ir.AttributeType(int(attribute.type)) for attribute in declared}
        super().__init__(
            name,
            domain,
            1,
            doc,
            inputs=[self._formal(parameter) for parameter in self._inputs],
            outputs=[self._formal(parameter) for parameter in self._outputs],
            type_constraints=[(key, list(map(_type_text, allowed)), "") for key, allowed in self._allowed.items()],
            attributes=declared,
        )

    @property
    def has_body(self) -> bool:
        return self._body is not None

    def objection(self, node: ir.Node) -> str | None:
        """What makes the node invalid, if anything does."""
        if self._fixed_inputs and any(node.inputs[len(self._inputs) :]):
            return f"has {len(node.inputs)} inputs, and takes at most {len(self._inputs)}"
        for i, parameter in enumerate(self._inputs):
            if parameter.option == _Option.Single and (i >= len(node.inputs) or node.inputs[i] is None):
                return f"lacks its input {i}"
        for name, attribute in node.attributes.items():
            kind = self._attribute_types.get(name)
            if kind is not None and attribute.type not in (kind, _WHOLE_NUMBERS.get(kind)):
                return f"has an attribute {name!r} that is not of type {kind.name}"
        for name in self._positive:
            if node.attributes.get_int(name, 0) < 1:
                return f"needs a positive attribute {name!r}"
        for name in self._required:
            if name not in node.attributes:
                return f"lacks its attribute {name!r}"
        return None

    def output_types(self, node: ir.Node) -> list[ir.DataType | None]:
        """The types of a valid node's outputs, as far as known. None is known if the node goes beyond the schema."""
        bound = self._bound_types(node) or {}
        found = [bound.get(parameter.type_name) for parameter in self._outputs]
        if bound and self._output_type:
            found[0] = self._output_type(node)
        return found

    def body_of(self, node: ir.Node, attributes: Mapping[str, Any], opset: int) -> onnx.FunctionProto | None:
        """A valid node in the standard operators of `opset`, if they can say it. `attributes` includes the defaults."""
        if self._body is None or self._bound_types(node) is None:
            return None
        builder = Builder(opset, [i for i, value in enumerate(node.outputs) if value.name])
        names = [f"input_{i}" for i in range(len(node.inputs))]
        outputs = [""] * len(node.outputs)
        try:
            inputs = [value and _term(builder, name, value) for name, value in zip(names, node.inputs, strict=True)]
            while inputs[-1] is None:
                inputs.pop()
            made = self._body(builder, *inputs, **self._with_floats(attributes))
            results, types = [made] if isinstance(made, Term) else made, self.output_types(node)
            for i in builder.wanted:
                if i >= len(results) or (result := results[i]) is None:
                    return None
                outputs[i] = result.cast(types[i] or result.dtype).name
        except NoBody:
            return None
        imports = [onnx.helper.make_opsetid("", opset)]
        return onnx.helper.make_function(self.domain, self.name, names, outputs, builder.nodes, imports)

    def _bound_types(self, node: ir.Node) -> dict[str, ir.DataType] | None:
        """The type that the inputs give to each variable, or None if the node has what the schema does not describe."""
        if not self._any_attributes and node.attributes.keys() - self._attribute_types.keys():
            return None
        bound: dict[str, ir.DataType] = {}
        for i, value in enumerate(node.inputs):
            if value is None:
                continue
            parameter = self._inputs[min(i, len(self._inputs) - 1)]
            variadic = parameter.option == _Option.Variadic
            if (i >= len(self._inputs) and not variadic) or not isinstance(value.type, ir.TensorType | None):
                return None
            if dtype := value.dtype:
                if dtype.name.lower() not in self._allowed.get(parameter.type_name, [parameter.type_name]):
                    return None
                if not variadic and bound.setdefault(parameter.type_name, dtype) != dtype:
                    return None
        return bound

    def _with_floats(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """The attributes, with floats where a model has written whole numbers for them."""
        converted = dict(attributes)
        for name, setting in attributes.items():
            if self._attribute_types.get(name) == FLOAT:
                converted[name] = float(setting)
            elif self._attribute_types.get(name) == FLOATS:
                converted[name] = [float(each) for each in setting]
        return converted

    def _formal(self, parameter: _Parameter) -> OpSchema.FormalParameter:
        is_variable = parameter.type_name in self._allowed
        variadic = parameter.option == _Option.Variadic
        return OpSchema.FormalParameter(
            parameter.name,
            parameter.type_name if is_variable else f"tensor({parameter.type_name})",
            param_option=parameter.option,
            is_homogeneous=not variadic,
            min_arity=0 if variadic else 1,
        )


def input_type(node: ir.Node, position: int, absent: ir.DataType | None = None) -> ir.DataType | None:
    """The type of one of the node's inputs, or `absent` if the node leaves it out."""
    value = node.inputs[position] if 0 <= position < len(node.inputs) else None
    return value.dtype if value else absent


def _type_text(name: str) -> str:
    return name if "(" in name else f"tensor({name})"


def _parameters(text: str) -> list[_Parameter]:
    parameters = []
    for each in text.split(","):
        name, type_name = map(str.strip, each.split(":"))
        parameters.append(_Parameter(name.rstrip("?*"), _MARKS.get(name[-1], _Option.Single), type_name))
    return parameters


def _attribute(name: str, type_or_default: Any, required: bool) -> OpSchema.Attribute:
    if isinstance(type_or_default, ir.AttributeType):
        return OpSchema.Attribute(name, getattr(OpSchema.AttrType, type_or_default.name), required=required)
    return OpSchema.Attribute(name, onnx.helper.make_attribute(name, type_or_default))


def _term(builder: Builder, name: str, value: ir.Value) -> Term:
    if not value.dtype:
        raise NoBody
    return Term(builder, name, value.dtype, value.shape)
