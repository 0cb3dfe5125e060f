"""OpenVINO as a provider: each partition becomes a small ONNX model, which OpenVINO compiles.

pip install --no-deps openvino && pip install ./examples/splice_openvino
splice compare resnet50.onnx --provider openvino
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

import splice

OPERATORS = {
    "Add", "AveragePool", "BatchNormalization", "Clip", "Concat", "Conv", "Flatten", "Gemm", "GlobalAveragePool",
    "MatMul", "MaxPool", "Mul", "ReduceMean", "Relu", "Reshape", "Sigmoid", "Softmax", "Sub", "Tanh", "Transpose",
}  # fmt: skip


class OpenVinoProvider:
    """Runs partitions on an OpenVINO device. OpenVINO moves the tensors, so to Splice it works on the host."""

    def __init__(self, device: str = "CPU") -> None:
        try:
            import openvino
        except ImportError:
            raise splice.errors.ProviderUnavailable("It needs `pip install --no-deps openvino`.") from None
        self._core, self._name = openvino.Core(), device

    def claim(self, free: Sequence[ir.Node], ctx: splice.Context) -> Iterator[splice.Claim | splice.Decline]:
        for node in free:
            fed = [value for value in node.inputs if value and ctx.constant(value) is None]
            if node.domain or node.op_type not in OPERATORS or len(node.outputs) > 1:
                yield splice.Decline(node, "it is not among the example's operators")
            elif any(value.dtype != ir.DataType.FLOAT or value.shape is None for value in (*fed, *node.outputs)):
                yield splice.Decline(node, "the example takes only float32 tensors of known rank")
            else:
                yield splice.Claim([node])

    def compile(self, partition: splice.Partition, ctx: splice.Context) -> splice.Kernel:
        fed = [i for i, value in enumerate(partition.inputs) if ctx.constant(value) is None]
        settings: dict[str, Any] = {"INFERENCE_PRECISION_HINT": "f32"}  # The default may be bfloat16.
        if self._name == "CPU":
            settings["INFERENCE_NUM_THREADS"] = ctx.threads
        try:
            compiled = self._core.compile_model(self._core.read_model(_as_model(partition, ctx)), self._name, settings)
        except RuntimeError as error:
            raise splice.Unsupported(f"OpenVINO refused it: {str(error).strip().splitlines()[-1]}") from error
        request = compiled.create_infer_request()

        def kernel(inputs: Sequence[Any]) -> list[Any]:
            arrays = [np.asarray(inputs[i], order="C") for i in fed]
            if not all(array.size and np.isfinite(array).all() for array in arrays):
                raise splice.Unsupported("OpenVINO does not follow ONNX on empty tensors, NaN or infinity")
            results = request.infer(arrays)
            return [results[port] for port in compiled.outputs]

        return kernel


def _as_model(partition: splice.Partition, ctx: splice.Context) -> bytes:
    graph = onnx.GraphProto(name="partition", node=map(ir.serde.serialize_node, partition.nodes))
    for value in partition.inputs:
        if ctx.constant(value) is not None:  # Baked: it goes into the compiled model, and is not passed in runs.
            graph.initializer.append(onnx.numpy_helper.from_array(ctx.bake(value), value.name))
        else:
            dims = [dim if isinstance(dim, int) else None for dim in value.shape or ()]
            graph.input.append(onnx.helper.make_tensor_value_info(str(value.name), onnx.TensorProto.FLOAT, dims))
    graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in partition.outputs)
    opset = max(map(ctx.since_version, partition.nodes))  # The oldest in which each node keeps its meaning.
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)]).SerializeToString()


@splice.hookimpl
def splice_providers() -> list[splice.ProviderSpec]:
    return [splice.ProviderSpec("openvino", splice.API_VERSION, OpenVinoProvider)]  # One request: not reentrant.
