"""The core's side of `splice.Context`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from splice.contract import HOST, Body, Branch, Quantized
from splice.errors import PluginError
from splice.operators.growth import meter_of
from splice.operators.schemas import Form, form_of
from splice.runtime.job import unheard
from splice.runtime.settings import Settings
from splice.runtime.uploads import Uploads


@dataclass(frozen=True)
class GraphContext(Settings):
    """The context of one graph. `splice.Context` says what its methods mean."""

    opsets: Mapping[str, int]
    uploads: Uploads = field(default_factory=Uploads)
    constants: dict[ir.Value, NDArray[Any]] = field(default_factory=dict)
    dequantized: dict[ir.Value, Quantized] = field(default_factory=dict)
    forms: dict[ir.Node, Form] = field(default_factory=dict)
    compile_body: Callable[[ir.Node, str], Body] | None = None
    prepare_body: Callable[[ir.Node, str], Branch] | None = None
    changed: Callable[[], None] = unheard
    baked: set[ir.Value] = field(default_factory=set)

    def for_partition(self) -> GraphContext:
        """The same context with nothing baked yet."""
        return replace(self, baked=set())

    def since_version(self, node: ir.Node) -> int:
        return self._form(node).since_version

    def inputs(self, node: ir.Node) -> Sequence[ir.Value | None]:
        return self._form(node).inputs

    def attributes(self, node: ir.Node) -> Mapping[str, Any]:
        return self._form(node).attributes

    def constant(self, value: ir.Value) -> NDArray[Any] | None:
        return self.constants.get(value)

    def quantized(self, value: ir.Value) -> Quantized | None:
        return self.dequantized.get(value)

    def body(self, node: ir.Node, attribute: str) -> Body:
        if self.compile_body is None:
            raise PluginError("ctx.body can be called only inside compile.")
        return self.compile_body(node, attribute)

    def branch(self, node: ir.Node, attribute: str) -> Branch:
        if self.prepare_body is None:
            raise PluginError("ctx.branch can be called only inside claim or compile.")
        return self.prepare_body(node, attribute)

    def metered(self, node: ir.Node, function: Callable[..., Any]) -> Callable[..., Any]:
        return meter_of(node, self).around(function, self.memory_limit is not None)

    def bake(self, value: ir.Value, *, copy: bool = True) -> NDArray[Any]:
        if value not in self.constants:
            raise PluginError(f"{value.name!r} is not a constant, so it cannot be baked. Ask ctx.constant first.")
        self.baked.add(value)
        return self.uploads.of(self.constants[value], HOST) if copy else self.constants[value]

    def _form(self, node: ir.Node) -> Form:
        if node not in self.forms:
            form = form_of(node, self.opsets[node.domain])
            self.constants.update(form.constants)
            self.forms[node] = form
        return self.forms[node]
