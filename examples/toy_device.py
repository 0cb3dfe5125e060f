"""A provider that compiles whole partitions for a device with its own memory.

The device is a pretend accelerator. Its memory is a table of buffers that the host sees only through handles, and
it runs programs of three-address instructions. Try it with the plugins.toml beside this file:

    PYTHONPATH=examples SPLICE_PLUGINS=examples/plugins.toml splice conform toy
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx_ir import DataType, Node

import splice

INSTRUCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Mul": np.multiply,
    "MatMul": np.matmul,
    "Relu": lambda x: np.maximum(x, 0),
    "Tanh": np.tanh,
}


@dataclass(frozen=True, eq=False)
class Handle:
    address: int


@dataclass(frozen=True)
class Instruction:
    name: str
    sources: Sequence[int]


class Accelerator:
    def __init__(self) -> None:
        self._memory: dict[int, np.ndarray] = {}
        self._addresses = itertools.count()

    def write(self, array: np.ndarray) -> Handle:
        """Copy an array to the device. It may arrive read-only and with any strides."""
        handle = Handle(next(self._addresses))
        self._memory[handle.address] = np.array(array, order="C")
        weakref.finalize(handle, self._memory.pop, handle.address)  # Splice drops a handle after its last use.
        return handle

    def read(self, handle: Handle) -> np.ndarray:
        return self._memory[handle.address].copy()

    def launch(
        self, program: Sequence[Instruction], arguments: Sequence[Handle], results: Sequence[int]
    ) -> list[Handle]:
        """Run a program. The arguments fill the first registers, and each instruction fills the next."""
        registers = [self._memory[handle.address] for handle in arguments]
        for instruction in program:
            registers.append(INSTRUCTIONS[instruction.name](*(registers[i] for i in instruction.sources)))
        return [self.write(registers[i]) for i in results]


ACCELERATOR = Accelerator()
DEVICE = splice.Device("toy", ACCELERATOR.write, ACCELERATOR.read)


class ToyProvider:
    def claim(self, free: Sequence[Node], ctx: splice.Context) -> Iterator[splice.Claim | splice.Decline]:
        for node in free:
            if node.domain or node.op_type not in INSTRUCTIONS or node.attributes:
                yield splice.Decline(node, "the toy has no such instruction")
            elif any(value is None or value.dtype != DataType.FLOAT for value in node.inputs):
                yield splice.Decline(node, "the toy computes in float32 only")
            else:  # Only a product justifies a trip to the device. The others come along if they are next to one.
                yield splice.Claim([node], worthwhile=node.op_type == "MatMul")

    def compile(self, partition: splice.Partition, ctx: splice.Context) -> splice.Kernel:
        """One program for the whole partition. Weights are among the inputs, and Splice uploads them once."""
        values = [*partition.inputs, *(node.outputs[0] for node in partition.nodes)]
        register = {value: i for i, value in enumerate(values)}
        program = [Instruction(node.op_type, [register[x] for x in node.inputs if x]) for node in partition.nodes]
        results = [register[value] for value in partition.outputs]
        return lambda handles: ACCELERATOR.launch(program, handles, results)


@splice.hookimpl
def splice_providers() -> list[splice.ProviderSpec]:
    return [splice.ProviderSpec("toy", splice.API_VERSION, ToyProvider, DEVICE)]
