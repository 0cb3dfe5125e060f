"""The provider: claim nodes, and send each partition through lower, fuse, layout, generate and run."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence

from onnx_ir import Node

import splice
from splice import GraphOptimizationLevel as Level
from splice_fused import lower
from splice_fused.generate.jit import can_execute
from splice_fused.generate.target import host_target
from splice_fused.layout.schedule import Machine
from splice_fused.layout.weights import Weights
from splice_fused.run.borders import Staged, bordered
from splice_fused.run.kernel import FusedKernel
from splice_fused.run.pool import Pool
from splice_fused.run.runtime import Runtime

_NOT_EXECUTABLE = "this process may not make memory executable"


class FusedProvider:
    """One session's fused provider. Its threads start when the first partition is compiled."""

    def __init__(self, target: str | None, guard_pages: bool) -> None:
        self._target, self._guarded = host_target(target), guard_pages
        self._started: tuple[Machine, Runtime] | None = None
        self._can_execute = can_execute()
        if not self._can_execute:
            logging.getLogger("splice").warning(
                f"The fused provider is not used: {_NOT_EXECUTABLE}. For its speed, allow that (in systemd, "
                f"MemoryDenyWriteExecute=no)."
            )

    def claim(self, free: Sequence[Node], ctx: splice.Context) -> Iterable[splice.Claim | splice.Decline]:
        if not self._can_execute:
            return [splice.Decline(node, _NOT_EXECUTABLE) for node in free]
        return lower.claim(free, ctx)

    def compile(self, partition: splice.Partition, ctx: splice.Context) -> splice.Kernel:
        fusing = ctx.optimization_level >= Level.ORT_ENABLE_EXTENDED
        if self._started is None:
            winograd = ctx.optimization_level >= Level.ORT_ENABLE_ALL
            self._started = (
                Machine(self._target, ctx.threads, winograd, Weights(self._guarded, flushing=fusing)),
                Runtime(Pool(ctx.threads, ctx.bind_threads, self._target), self._target, ctx.arena, self._guarded),
            )
        stages = []
        for stage in lower.stages(partition, ctx):
            recipe = lower.recipe(stage, ctx)
            stages.append((stage, bordered(FusedKernel(recipe, *self._started, fusing), recipe)))
        return stages[0][1] if len(stages) == 1 else Staged(partition, stages)

    def close(self) -> None:
        started, self._started = self._started, None
        if started:
            _, runtime = started
            runtime.close()
