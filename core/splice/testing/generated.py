"""One-node cases from the recipes, for each type and opset that an operator's schemas allow."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from splice.operators.schemas import NOW_INPUTS
from splice.testing.case import Case, Feeds
from splice.testing.recipes import RECIPES, Constant, Draw, Variant

TYPES = "float double float16 bfloat16 int64 int32 int16 int8 uint64 uint32 uint16 uint8 bool"
_PROBES = 2  # A provider that declines this many first cases of a family is spared the rest, except of a main one.


@dataclass(frozen=True)
class Family:
    """An operator in one opset and type."""

    operator: str
    opset: int
    type: str
    main: bool
    """Whether this is the operator's newest opset with its first type."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(self.type.upper()))

    def cases(self) -> Iterator[Case]:
        """One case for each variant, with two sets of feeds. Every other case leaves its sizes open."""
        entry = RECIPES[self.operator]
        first, second = (entry.recipe(Draw(self.dtype, seed, self.opset)) for seed in (1, 2))
        for number, (one, other) in enumerate(zip(first, second, strict=True)):
            if one.since <= self.opset and (model := self._model(one, open_sizes=number % 2 == 1)):
                name = f"{self.operator} opset {self.opset} {self.type}, {one.label}"
                feeds = [_feeds(one), _feeds(other)]
                yield Case(name, self.operator, model, feeds, None, entry.tolerance, threads=self.main)

    def gives_up(self, declined: int) -> bool:
        return not self.main and declined >= _PROBES

    def _model(self, variant: Variant, open_sizes: bool) -> bytes | None:
        """The variant as a one-node model, or None if this opset cannot express it."""
        schema = onnx.defs.get_schema(self.operator, self.opset)
        inputs, attributes = list(variant.inputs), dict(variant.attributes)
        for name, position in NOW_INPUTS.get(self.operator, {}).items():
            if name in schema.attributes and position < len(inputs) and (given := inputs[position]) is not None:
                if not isinstance(given, Constant):
                    return None
                listed = schema.attributes[name].type == onnx.defs.OpSchema.AttrType.INTS
                attributes[name] = given.array.tolist() if listed else given.array.item()
                inputs[position] = None
        while inputs and inputs[-1] is None:
            inputs.pop()
        required = {name for name, attribute in schema.attributes.items() if attribute.required}
        if len(inputs) > schema.max_input or not required <= attributes.keys() <= schema.attributes.keys():
            return None
        names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
        results = [f"y{i}" for i in range(variant.outputs)]
        graph = helper.make_graph(
            [helper.make_node(self.operator, names, results, **attributes)],
            self.operator,
            declared(_feeds(variant), open_sizes),
            [onnx.ValueInfoProto(name=name) for name in results],
            [
                numpy_helper.from_array(np.asarray(x.array), f"x{i}")
                for i, x in enumerate(inputs)
                if isinstance(x, Constant)
            ],
        )
        return as_model(graph, self.opset)


def declared(feeds: Feeds, open_sizes: bool) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim if open_sizes else x.shape
        )
        for name, x in feeds.items()
    ]


def every_node(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The graph's nodes, and those of their bodies."""
    bodies = (attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g"))
    return [*graph.node, *(node for body in bodies for node in every_node(body))]


def as_model(graph: onnx.GraphProto, opset: int) -> bytes:
    imports = [helper.make_opsetid("", opset)]
    version = max(helper.find_min_ir_version_for(imports, ignore_unknown=True), 4) if opset < 24 else onnx.IR_VERSION
    if any(node.domain == "ai.onnx.ml" for node in every_node(graph)):
        imports.append(helper.make_opsetid("ai.onnx.ml", 3))
    return helper.make_model(graph, opset_imports=imports, ir_version=version).SerializeToString()


def _feeds(variant: Variant) -> Feeds:
    return {f"x{i}": np.asarray(x) for i, x in enumerate(variant.inputs) if not isinstance(x, Constant | None)}


@cache
def families() -> list[Family]:
    """The families of all recipes: every type in the newest opset, and the first type in each older one."""
    history: dict[str, list[onnx.defs.OpSchema]] = {}
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda each: -each.since_version):
        if not schema.domain and schema.name in RECIPES:
            history.setdefault(schema.name, []).append(schema)
    found = []
    for operator, (newest, *older) in sorted(history.items()):
        for i, name in enumerate(_allowed_types(newest)):
            found.append(Family(operator, newest.since_version, name, main=i == 0))
        for schema in older:
            found += [Family(operator, schema.since_version, name, main=False) for name in _allowed_types(schema)[:1]]
    return found


def _allowed_types(schema: onnx.defs.OpSchema) -> list[str]:
    """Those of TYPES that the schema allows for the input whose type its recipe varies."""
    formal = schema.inputs[RECIPES[schema.name].typed_input].type_str
    constraints = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    return [name for name in TYPES.split() if f"tensor({name})" in constraints.get(formal, [formal])]
