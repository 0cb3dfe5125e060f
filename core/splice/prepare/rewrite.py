"""Let plugins change a session's model, before it is prepared."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import NameFixPass

from splice.errors import PluginError, SpliceError
from splice.model.source import Source
from splice.prepare.deserialize import ir_model, readable_copy
from splice.runtime.mapped import check_files
from splice.system.wording import listed


def rewritten(source: Source, hooks: Sequence[tuple[str, Callable[..., object]]]) -> Source:
    """The model after each plugin's `splice_rewrite`. The weights that they leave are not copied.

    An initializer that a feed may override shows as a plain input, so that no plugin folds it.
    """
    check_files(source.weights.values())
    skeleton = source.skeleton
    inputs = {info.name: info for info in skeleton.graph.input}
    overridable = {name: array for name, array in source.weights.items() if name in inputs and skeleton.ir_version > 3}
    model = _as_model(source, overridable)
    ports = _ports(model)
    for name, hook in hooks:
        try:
            hook(model=model)
        except SpliceError:
            raise
        except Exception as error:
            raise PluginError(f"The rewriter {name!r} failed: {type(error).__name__}: {error}") from error
        for side, old, new in zip(("inputs", "outputs"), ports, _ports(model), strict=True):
            if new != old:
                raise PluginError(f"The rewriter {name!r} made the {side} {listed(new)}. They must stay {listed(old)}.")
    try:
        proto, weights = _as_proto(model)
    except Exception as error:
        names = listed(name for name, _ in hooks)
        raise PluginError(f"After the rewriters {names} the model is malformed: {error.__cause__ or error}") from error
    for infos, declared in ((proto.graph.input, inputs), (proto.graph.output, _outputs(skeleton))):
        for info in infos:
            if not info.HasField("type"):  # onnx-ir has none for maps.
                info.CopyFrom(declared[info.name])
    proto.graph.input.extend(info for name, info in inputs.items() if name in weights and name not in overridable)
    return Source(proto, weights | overridable)


def _as_model(source: Source, overridable: dict[str, NDArray[Any]]) -> ir.Model:
    model = ir_model(readable_copy(source))
    constants = source.weights.keys() - overridable.keys()
    weights = [value for value in model.graph.inputs if value.name in constants]
    model.graph.inputs[:] = [value for value in model.graph.inputs if value.name not in constants]
    for value in weights:
        array = source.weights[str(value.name)]
        kind = ir.DataType.STRING if array.dtype.kind in "OSU" else None
        value.const_value = tensor = ir.Tensor(array, kind, name=value.name)
        value.dtype, value.shape = tensor.dtype, ir.Shape(array.shape)
        model.graph.register_initializer(value)
    return model


def _as_proto(model: ir.Model) -> tuple[onnx.ModelProto, dict[str, NDArray[Any]]]:
    NameFixPass()(model)
    weights = {}
    for name, value in model.graph.initializers.items():
        assert value.const_value is not None
        weights[name] = array = np.asarray(value.const_value.numpy()).view()
        array.flags.writeable = False
    model.graph.initializers.clear()
    return ir.serde.serialize_model(model), weights


def _ports(model: ir.Model) -> list[list[str | None]]:
    return [[value.name for value in side] for side in (model.graph.inputs, model.graph.outputs)]


def _outputs(model: onnx.ModelProto) -> dict[str, onnx.ValueInfoProto]:
    return {info.name: info for info in model.graph.output}
