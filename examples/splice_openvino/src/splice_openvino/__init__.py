"""OpenVINO as a provider: each partition becomes a small ONNX model, which OpenVINO compiles.

What it has compiled is stored, so the next start only imports that.

pip install --no-deps openvino && pip install ./examples/splice_openvino
splice compare resnet50.onnx --provider openvino fused
"""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import splice

if TYPE_CHECKING:
    from onnx_ir import Node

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
        self._core, self._name, self._version = openvino.Core(), device, openvino.__version__

    def claim(self, free: Sequence[Node], ctx: splice.Context) -> Iterator[splice.Claim | splice.Decline]:
        import onnx_ir as ir  # Only here, so that a start from a stored plan does without.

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
        for value in partition.inputs:
            if ctx.constant(value) is not None:  # It goes into the compiled model, and is not passed in runs.
                ctx.bake(value, copy=False)
        try:
            model = self._core.read_model(ctx.to_onnx(partition).SerializeToString())
            return OpenVinoKernel(self._core.compile_model(model, self._name, self._settings(ctx.threads)), fed)
        except RuntimeError as error:
            raise splice.Unsupported(f"OpenVINO refused it: {str(error).strip().splitlines()[-1]}") from error

    def fingerprints(self) -> list[str]:
        """What a compiled model depends on, beside the options and this package, which Splice knows."""
        about = [self._core.get_property(self._name, key) for key in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
        return [f"{self._version} {about}"]

    def save(self, kernel: OpenVinoKernel) -> Any:
        exported = io.BytesIO()
        kernel.compiled.export_model(exported)
        return np.frombuffer(exported.getbuffer(), np.uint8), kernel.fed  # An array is mapped, where bytes are read.

    def load(self, saved: Any, ctx: splice.LoadContext) -> splice.Kernel:
        exported, fed = saved
        compiled = self._core.import_model(io.BytesIO(exported), self._name, self._settings(ctx.threads))
        return OpenVinoKernel(compiled, fed)

    def _settings(self, threads: int) -> dict[str, Any]:
        settings: dict[str, Any] = {"INFERENCE_PRECISION_HINT": "f32"}  # The default may be bfloat16.
        return settings | {"INFERENCE_NUM_THREADS": threads} if self._name == "CPU" else settings


class OpenVinoKernel:
    """A compiled model. `fed` has the places of its inputs among the partition's."""

    def __init__(self, compiled: Any, fed: Sequence[int]) -> None:
        self.compiled, self.fed = compiled, fed
        self._request = compiled.create_infer_request()

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        arrays = [np.asarray(inputs[i], order="C") for i in self.fed]
        if not all(array.size and np.isfinite(array).all() for array in arrays):
            raise splice.Unsupported("OpenVINO does not follow ONNX on empty tensors, NaN or infinity")
        results = self._request.infer(arrays)
        return [results[port] for port in self.compiled.outputs]


@splice.hookimpl
def splice_providers() -> list[splice.ProviderSpec]:
    return [splice.ProviderSpec("openvino", splice.API_VERSION, OpenVinoProvider)]  # One request: not reentrant.
