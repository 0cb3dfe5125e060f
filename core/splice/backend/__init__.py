"""Splice behind `onnx.backend`'s interface, so that the standard's own test runner works with it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from splice.errors import InvalidArgument, UnsupportedOperator
from splice.session import InferenceSession

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self._session = session

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Run on a dict, a list in the model's order, or one array. Results can be indexed by name too."""
        if not isinstance(inputs, Mapping):
            values = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            names = [each.name for each in self._session.get_inputs()]
            if len(values) != len(names):
                raise InvalidArgument(f"The model takes {len(names)} inputs, {names}, but got {len(values)}.")
            inputs = dict(zip(names, values, strict=True))
        results = base.namedtupledict("Outputs", [each.name for each in self._session.get_outputs()])
        return results(*self._session.run(None, inputs))


class Backend(base.Backend):
    """Splice as onnx's test runner wants it. Its methods take `providers` and `sess_options` as keywords."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether the device is the CPU."""
        return device.split(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
        """Whether the providers run all of the model's operators."""
        try:
            return cls.supports_device(device) and bool(cls.prepare(model, device, **options))
        except UnsupportedOperator:
            return False

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> base.BackendRep:
        """Load and compile a model. The result has a method `run`."""
        if not cls.supports_device(device):
            raise InvalidArgument(f"splice.backend runs on 'CPU', but was asked for {device!r}.")
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        return _Prepared(InferenceSession(source, options.get("sess_options"), options.get("providers")))

    @classmethod
    def run_model(cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
        """Load a model, and run it once."""
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Run one node, in its newest form unless `opset_version` is given."""
        feeds = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        declared = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        newest = (
            onnx.defs.get_schema(node.op_type, node.domain).since_version
            if onnx.defs.has(node.op_type, node.domain)
            else 1
        )
        opset = onnx.helper.make_opsetid(node.domain, options.get("opset_version", newest))
        model = onnx.helper.make_model(onnx.helper.make_graph([node], "node", declared, outputs), opset_imports=[opset])
        return cls.prepare(model, device, **options).run(feeds)


is_compatible, prepare, supports_device = Backend.is_compatible, Backend.prepare, Backend.supports_device
run_model, run_node = Backend.run_model, Backend.run_node
