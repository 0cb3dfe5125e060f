"""One session's torch provider."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Sequence

import torch
from onnx_ir import Node

import splice
from splice_torch import claims
from splice_torch.calls import calls_of
from splice_torch.compiler import compile_for_inference
from splice_torch.kernel import CpuKernel, DeviceKernel
from splice_torch.memory import CPU, as_splice_device, keep_freed_memory
from splice_torch.options import Options
from splice_torch.settings import affordable_threads
from splice_torch.training import TrainingProvider
from splice_torch.weights import Weights


class TorchProvider:
    def __init__(
        self,
        device: torch.device,
        nodes: Sequence[str] | None = None,
        graphs: bool = False,
        tf32: bool = False,
        precision: str = "float32",
        compile: bool = False,
    ) -> None:
        self._options = Options(device, nodes, graphs, tf32, precision, compile)
        self.device = as_splice_device(device)
        self._weights: Weights = weakref.WeakValueDictionary()
        if device == CPU:
            keep_freed_memory()

    def claim(self, free: Sequence[Node], ctx: splice.Context) -> Iterable[splice.Claim | splice.Decline]:
        return claims.claim(free, ctx, self._options.nodes)

    def compile(self, partition: splice.Partition, ctx: splice.Context) -> splice.Kernel:
        options = self._options
        calls = calls_of(partition, ctx, options.device)
        compiled = compile_for_inference(partition, calls, ctx, options, self._weights)
        kind = CpuKernel if options.device == CPU else DeviceKernel
        return kind(compiled, affordable_threads(ctx.threads), options)

    def for_training(self, watched: Collection[str], normalising: Collection[str]) -> TrainingProvider:
        """A provider on the same device whose tensors keep their gradients.

        watched: the names of the nodes that it must run. The caller may still add to them until nodes are claimed.
        normalising: the names of the BatchNormalizations that have a train mode.
        """
        return TrainingProvider(self._options.device, watched, normalising)
