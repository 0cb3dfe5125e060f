"""The core's side of `splice.Context`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from splice.contract import Body, Branch, Partition, Quantized
from splice.errors import PluginError
from splice.model.source import FunctionKey, Source
from splice.operators.growth import meter_of
from splice.operators.schemas import Form, form_of
from splice.prepare import stand_alone
from splice.prepare.doubts import Doubt, proved_shape
from splice.runtime.job import unheard
from splice.runtime.plan import Withheld
from splice.runtime.ports import Dims
from splice.runtime.settings import Settings
from splice.runtime.uploads import Uploads


@dataclass(frozen=True)
class GraphContext(Settings):
    """The context of one graph. `splice.Context` says what its methods mean."""

    opsets: Mapping[str, int]
    functions: Mapping[FunctionKey, onnx.FunctionProto] = field(default_factory=dict)
    withheld: Sequence[Withheld] = ()
    """What applies to this graph."""
    doubts: dict[ir.Value, Doubt] = field(default_factory=dict)
    taken_on_trust: set[ir.Value] = field(default_factory=set)
    """The values whose shapes only the model declares."""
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

    def proved_shape(self, value: ir.Value) -> Dims | None:
        """The value's shape, with None for each size that inference has only guessed."""
        return proved_shape(value, self.doubts.get(value, Doubt.NONE))

    def to_onnx(self, partition: Partition) -> onnx.ModelProto:
        return stand_alone.whole(self._stand_alone(partition))

    def fingerprint(self, partition: Partition) -> str:
        return stand_alone.fingerprint(self._stand_alone(partition), self.uploads.digest)

    def metered(self, node: ir.Node, function: Callable[..., Any]) -> Callable[..., Any]:
        return meter_of(node, self).around(function, self.memory_limit is not None)

    def bake(self, value: ir.Value, *, copy: bool = True) -> NDArray[Any]:
        if value not in self.constants:
            raise PluginError(f"{value.name!r} is not a constant, so it cannot be baked. Ask ctx.constant first.")
        self.baked.add(value)
        return self.uploads.on_host(self.constants[value]) if copy else self.constants[value]

    def _stand_alone(self, partition: Partition) -> Source:
        return stand_alone.source_of(partition, self.opsets, self.functions, self.constants, self.proved_shape)

    def _form(self, node: ir.Node) -> Form:
        if node not in self.forms:
            form = form_of(node, self.opsets[node.domain])
            self.constants.update(form.constants)
            self.forms[node] = form
        return self.forms[node]
