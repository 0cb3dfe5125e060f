"""The provider: claim nodes, compile partitions, and save and load their kernels.

The compiler and LLVM are imported when a node is first offered, so a session with a stored plan has neither.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import llvmlite
from numpy.typing import NDArray

import splice
from splice_fused import stored
from splice_fused.native import abi, cpu
from splice_fused.native.imports import importing
from splice_fused.native.loader import can_execute
from splice_fused.native.target import check_runnable, runnable_targets
from splice_fused.run.kernel import Maker
from splice_fused.run.runtime import Entries, Runtime

if TYPE_CHECKING:
    from onnx_ir import Node

    from splice_fused.link.kernels import Compiler

_PRECISIONS = ["float32", "bfloat16"]
_NOT_EXECUTABLE = "this process may not make memory executable"


class FusedProvider:
    """One session's fused provider. Its threads start when the first partition is compiled or loaded."""

    def __init__(self, target: str | None, guard_pages: bool, precision: str) -> None:
        if precision not in _PRECISIONS:
            raise splice.errors.InvalidArgument(f"The option precision is {precision!r}. Use one of {_PRECISIONS}.")
        if target is not None:
            check_runnable(target)
        self._target, self._guarded, self._precision = target, guard_pages, precision
        self._runtime: Runtime | None = None
        self._compiler: Compiler | None = None
        self._loaded_constants: list[NDArray[Any]] = []
        """Those of which the compiler has not been told yet."""
        self._can_execute = can_execute()
        if not self._can_execute:
            logging.getLogger("splice").warning(
                f"The fused provider is not used: {_NOT_EXECUTABLE}. For its speed, allow that (in systemd, "
                f"MemoryDenyWriteExecute=no)."
            )

    def claim(self, free: Sequence[Node], ctx: splice.Context) -> Iterable[splice.Claim | splice.Decline]:
        if not self._can_execute:
            return [splice.Decline(node, _NOT_EXECUTABLE) for node in free]
        with importing:
            from splice_fused import lower
        return lower.claim(free, ctx)

    def compile(self, partition: splice.Partition, ctx: splice.Context) -> splice.Kernel:
        compiler = self._started_compiler(ctx)
        return compiler.kernel(partition, ctx, self._runtime or self._start(compiler.entries(), ctx))

    def fingerprints(self) -> list[str]:
        """Code for a named target serves any CPU that has its features, and other code only the same model of CPU."""
        if self._guarded:  # Stored weights have no guard pages.
            return []
        if not self._can_execute:
            return [_NOT_EXECUTABLE]
        model, features = cpu.identity()
        targets = [self._target] if self._target else [" ".join([model, *sorted(features)]), *runnable_targets()]
        return [f"llvmlite {llvmlite.__version__} {sys.platform} {abi.OBJECT_OFFSETS} {each}" for each in targets]

    def save(self, kernel: Any) -> stored.State:
        assert self._runtime
        return stored.saved(kernel, self._runtime.entries)

    def load(self, state: stored.State, ctx: splice.LoadContext) -> splice.Kernel:
        entries = stored.load_code(state)
        self._loaded_constants += stored.constants(state)
        maker = cache(partial(self._maker, ctx))
        return stored.restored(state, self._runtime or self._start(entries, ctx), maker, ctx.changed)

    def close(self) -> None:
        runtime, self._runtime, self._compiler, self._loaded_constants = self._runtime, None, None, []
        if runtime:
            runtime.close()

    def _start(self, entries: Entries, ctx: splice.Context | splice.LoadContext) -> Runtime:
        self._runtime = Runtime(entries, ctx.threads, ctx.bind_threads, ctx.arena, self._guarded)
        return self._runtime

    def _started_compiler(self, ctx: splice.Context) -> Compiler:
        if self._compiler is None:
            with importing:
                from splice_fused.link.kernels import Compiler
            self._compiler = Compiler(ctx, self._target, self._guarded, self._precision)
        constants, self._loaded_constants = self._loaded_constants, []
        self._compiler.share(constants)
        return self._compiler

    def _maker(self, loaded: splice.LoadContext, stage: int) -> Maker:
        partition, ctx = loaded.partition()
        return self._started_compiler(ctx).maker(partition, ctx, stage)
