"""A provider for a simulated NPU: int8 and float16, fixed shapes, a few MiB, a slow compiler and a queue.

pip install ./examples/splice_npu
splice conform npu
splice explain model.onnx --dim batch=2 --provider npu npu:device=npu:1 fused
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import splice
from splice_npu.chip import Chip, Kernel

if TYPE_CHECKING:
    from onnx_ir import Node

WORKSPACE = 1 << 20  # Kept free of weights, for the tensors that enter and leave programs.


class NpuProvider:
    def __init__(self, device: str = "npu:0", memory: int = 8 << 20) -> None:
        self._chip = chip = Chip(memory)
        self.device = splice.Device(
            device,
            chip.upload,
            chip.download,
            wait=chip.wait,
            prefetch=chip.prefetch,
            copy_from=lambda other: chip.copy_from_peer if other.name.startswith("npu:") else None,
            capacity=max(memory - WORKSPACE, 0),
        )

    def claim(self, free: Sequence[Node], ctx: splice.Context) -> Iterator[splice.Claim | splice.Decline]:
        from splice_npu import compiler  # It imports onnx-ir, which a start from a stored plan does without.

        return compiler.claim(free, ctx)

    def compile(self, partition: splice.Partition, ctx: splice.Context) -> splice.Kernel:
        from splice_npu import compiler

        return Kernel(self._chip, compiler.compile_program(partition, ctx))

    def fingerprints(self) -> list[str]:
        return ["simulated chip, revision 1"]

    def save(self, kernel: Kernel) -> Any:
        return kernel.program

    def load(self, saved: Any, ctx: splice.LoadContext) -> splice.Kernel:
        return Kernel(self._chip, saved)


@splice.hookimpl
def splice_providers() -> list[splice.ProviderSpec]:
    return [
        splice.ProviderSpec(
            "npu",
            splice.API_VERSION,
            NpuProvider,
            reentrant=True,
            device_kinds=("npu",),
            static_shapes=True,
            precision="float16",
        )
    ]
