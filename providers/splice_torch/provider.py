"""One session's torch provider."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from onnx_ir import Node, Value
from torch import Tensor

import splice
import splice_torch.ops  # noqa: F401  Fills the table.
from splice.errors import InvalidArgument
from splice_torch import claims, patterns
from splice_torch.calls import Call, calls_of
from splice_torch.kernel import CpuKernel, DeviceKernel
from splice_torch.memory import CPU, as_splice_device, typed_exhaustion
from splice_torch.program import Builder, Program, Side
from splice_torch.reuse import reusing
from splice_torch.settings import limited_threads


class TorchProvider:
    def __init__(
        self, device: torch.device, nodes: Sequence[str] | None = None, graphs: bool = False, tf32: bool = False
    ) -> None:
        if nodes is not None and not (isinstance(nodes, list | tuple) and all(isinstance(n, str) for n in nodes)):
            raise InvalidArgument(f"The option nodes must be a list of patterns such as '/layer1/*', but is {nodes!r}.")
        for name, setting in (("cuda_graphs", graphs), ("allow_tf32", tf32)):
            if setting not in (True, False):
                raise InvalidArgument(f"The option {name} must be True or False, but is {setting!r}.")
            if setting and device == CPU:
                raise InvalidArgument(f"The option {name} needs device='cuda'.")
        self.device = as_splice_device(device)
        self._device, self._nodes, self._graphs, self._tf32 = device, nodes, graphs, tf32
        self._weights: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()

    def claim(self, free: Sequence[Node], ctx: splice.Context) -> Iterable[splice.Claim | splice.Decline]:
        return claims.claim(free, ctx, self._nodes)

    def compile(self, partition: splice.Partition, ctx: splice.Context) -> splice.Kernel:
        program, fed, on_host = self._program(partition, calls_of(partition, ctx), ctx)
        if self._device == CPU:
            return CpuKernel(program, fed, ctx.threads)
        return DeviceKernel(program, fed, on_host, ctx.threads, self._graphs, self._tf32)

    def for_training(self, watched: Collection[str], normalising: Collection[str]) -> splice.Provider:
        """For `splice.training`, which reaches providers by name like the rest of the core."""
        from splice_torch.training import TrainingProvider

        return TrainingProvider(self._device, watched, normalising)

    def _program(
        self, partition: splice.Partition, calls: list[Call], ctx: splice.Context
    ) -> tuple[Program, list[int], tuple[list[bool], list[bool]]]:
        """With the positions of the inputs that it takes, and which of those and of its outputs are on the host."""
        if ctx.optimization_level >= splice.GraphOptimizationLevel.ORT_ENABLE_EXTENDED:
            calls = list(reusing(patterns.fuse(calls, partition.outputs, ctx), partition.outputs))
        fed = []
        for i, value in enumerate(partition.inputs):
            if ctx.constant(value) is None:
                fed.append(i)
            else:
                ctx.bake(value, copy=False)
        hosted = {value for claim in partition.claims for value in claim.on_host}

        def sided(values: Iterable[Value]) -> list[tuple[Value, Side]]:
            return [(value, Side.HOST if value in hosted else Side.DEVICE) for value in values]

        inputs, outputs = sided(partition.inputs[i] for i in fed), sided(partition.outputs)
        with limited_threads(ctx.threads), typed_exhaustion(self._device), torch.inference_mode(False):
            program = Builder(self._device, ctx, self._upload).program(inputs, calls, outputs)
        return program, fed, ([side is Side.HOST for _, side in inputs], [side is Side.HOST for _, side in outputs])

    def _upload(self, constant: NDArray[Any], form: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """All partitions and plans share one copy of each form of a weight."""
        if (tensor := self._weights.get(key := (id(constant), form))) is None:
            with splice.reading(constant):
                self._weights[key] = tensor = make().to(self._device, copy=True)
            tensor.__dict__["source"] = constant  # So that its id is not reused while the entry lives.
        return tensor
