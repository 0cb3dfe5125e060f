"""Make the kernel of a partition."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import splice
from splice import GraphOptimizationLevel as Level
from splice_fused import lower
from splice_fused.generate.walk import Lead, Serve
from splice_fused.layout.weights import Weights
from splice_fused.link.maker import RecipeMaker, Workshop
from splice_fused.link.precision import rounding
from splice_fused.native.target import host_target
from splice_fused.run.borders import Border, Bordered, Staged, bordered
from splice_fused.run.kernel import Facts, FusedKernel
from splice_fused.run.runtime import Entries, Runtime

_CACHES = {"GroupQueryAttention": (3, 4), "ScatterElements": (0,), "ScatterND": (0,)}
"""The inputs that an operator gives back with some rows replaced."""


class Compiler:
    """Compiles the partitions of one session."""

    def __init__(self, ctx: splice.Context, target: str | None, guarded: bool, precision: str) -> None:
        fusing = ctx.optimization_level >= Level.ORT_ENABLE_EXTENDED
        weights = Weights(guarded, flushing=fusing)
        cpu = host_target(target)
        rounded = rounding(precision, cpu, ctx.cache_dir)
        self._shop = Workshop(cpu, ctx.threads, ctx.portable, fusing, guarded, rounded, weights, ctx.cache_dir)
        self._winograd = ctx.optimization_level >= Level.ORT_ENABLE_ALL

    def entries(self) -> Entries:
        lead, serve = Lead(), Serve()
        names = self._shop.loaded([lead, serve] if self._shop.threads > 1 or self._shop.portable else [lead])
        return Entries(names[lead], names.get(serve))

    def share(self, constants: Iterable[NDArray[Any]]) -> None:
        """Let new programs use these constants of stored ones."""
        self._shop.weights.adopt(constants)

    def kernel(self, partition: splice.Partition, ctx: splice.Context, runtime: Runtime) -> splice.Kernel:
        stages = list(lower.stages(partition, ctx))
        kernels = [self._stage_kernel(stage, ctx, runtime) for stage in stages]
        if len(kernels) == 1:
            return kernels[0]
        values = (*partition.inputs, *(value for stage in stages for value in stage.outputs))
        slots = {value: i for i, value in enumerate(values)}
        reads = [[slots[value] for value in stage.inputs] for stage in stages]
        return Staged(list(zip(kernels, reads, strict=True)), [slots[value] for value in partition.outputs])

    def maker(self, partition: splice.Partition, ctx: splice.Context, stage: int) -> RecipeMaker:
        """The maker for one stage of a kernel that was stored."""
        return RecipeMaker(lower.recipe(list(lower.stages(partition, ctx))[stage], ctx), self._shop)

    def _stage_kernel(self, stage: splice.Partition, ctx: splice.Context, runtime: Runtime) -> FusedKernel | Bordered:
        """It generates code and packs weights now. If the shapes cannot be guessed, the first run does it."""
        recipe = lower.recipe(stage, ctx)
        maker = RecipeMaker(recipe, self._shop)
        inputs = [(port.position, np.dtype(np.int64) if port.dtype == object else port.dtype) for port in recipe.inputs]
        updated = {
            call.inputs[i] for call in recipe.calls for i in _CACHES.get(call.op_type, ()) if i < len(call.inputs)
        }
        caches = [i for i, port in enumerate(recipe.inputs) if port.value in updated and port.dtype not in lower.HALVES]
        facts = Facts(inputs, any(call.op_type == "If" for call in recipe.calls), self._winograd, caches)
        kernel = FusedKernel(facts, runtime, lambda: maker, ctx.changed)
        for listing, origin in maker.guessed(self._winograd):
            kernel.add(listing, self._winograd, origin)
        border = Border(
            entering=[port.position for port in recipe.inputs if port.dtype == object],
            texts=[i for i, port in enumerate(recipe.outputs) if port.dtype == object and not port.finish],
            leaving=[(i, port.finish) for i, port in enumerate(recipe.outputs) if port.finish],
            words=list(recipe.words),
        )
        return bordered(kernel, border)
