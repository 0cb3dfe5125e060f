"""One session's torch provider."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Sequence

import torch
from onnx_ir import Node

import splice
from splice.errors import InvalidArgument
from splice_torch import claims
from splice_torch.calls import calls_of
from splice_torch.compiler import Weights, compile_calls
from splice_torch.kernel import CpuKernel, DeviceKernel
from splice_torch.memory import CPU, as_splice_device
from splice_torch.settings import affordable_threads
from splice_torch.training import TrainingProvider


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
        self._weights: Weights = weakref.WeakValueDictionary()

    def claim(self, free: Sequence[Node], ctx: splice.Context) -> Iterable[splice.Claim | splice.Decline]:
        return claims.claim(free, ctx, self._nodes)

    def compile(self, partition: splice.Partition, ctx: splice.Context) -> splice.Kernel:
        calls = calls_of(partition, ctx, self._device)
        compiled = compile_calls(partition, calls, ctx, self._device, self._weights)
        if self._device == CPU:
            return CpuKernel(compiled, affordable_threads(ctx.threads))
        return DeviceKernel(compiled, affordable_threads(ctx.threads), self._graphs, self._tf32)

    def for_training(self, watched: Collection[str], normalising: Collection[str]) -> TrainingProvider:
        """A provider on the same device whose tensors keep their gradients.

        watched: the names of the nodes that it must run. The caller may still add to them until nodes are claimed.
        normalising: the names of the BatchNormalizations that have a train mode.
        """
        return TrainingProvider(self._device, watched, normalising)
