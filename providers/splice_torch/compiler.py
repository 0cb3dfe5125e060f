"""From a partition's calls to its program, for inference and for training alike."""

from __future__ import annotations

from collections.abc import Callable, Hashable, MutableMapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from onnx_ir import Value
from torch import Tensor

import splice
import splice_torch.ops  # noqa: F401  Fills the table.
from splice_torch import patterns
from splice_torch.calls import Call
from splice_torch.memory import CPU, typed_exhaustion
from splice_torch.program import Builder, Program, Side
from splice_torch.reuse import reusing
from splice_torch.settings import affordable_threads, limited_threads
from splice_torch.table import Kind

Weights = MutableMapping[Hashable, Tensor]
"""The constants that a provider has on its device. All its partitions and plans share one copy of each form."""


class Compiled(NamedTuple):
    program: Program
    fed: Sequence[int]
    """The positions, among the partition's inputs, of those that the program takes."""
    host_inputs: Sequence[bool]
    """For each of those, whether it arrives on the host."""
    host_outputs: Sequence[bool]


def compile_calls(
    partition: splice.Partition, calls: list[Call], ctx: splice.Context, device: torch.device, weights: Weights
) -> Compiled:
    if ctx.optimization_level >= splice.GraphOptimizationLevel.ORT_ENABLE_EXTENDED:
        calls = list(reusing(patterns.fuse(calls, ctx), partition.outputs))
    calls = _widening(calls, partition, ctx, device)
    fed = []
    for i, value in enumerate(partition.inputs):
        if ctx.constant(value) is None:
            fed.append(i)
        else:
            ctx.bake(value, copy=False)
    hosted = {value for claim in partition.claims for value in claim.on_host}
    inputs, outputs = [partition.inputs[i] for i in fed], partition.outputs

    def sided(values: Sequence[Value]) -> list[tuple[Value, Side]]:
        return [(value, Side.HOST if value in hosted else Side.DEVICE) for value in values]

    with limited_threads(affordable_threads(ctx.threads)), typed_exhaustion(device), torch.inference_mode(False):
        program = Builder(device, ctx, partial(_upload, device, weights)).program(sided(inputs), calls, sided(outputs))
    return Compiled(program, fed, [value in hosted for value in inputs], [value in hosted for value in outputs])


def _widening(
    calls: Sequence[Call], partition: splice.Partition, ctx: splice.Context, device: torch.device
) -> list[Call]:
    """The calls, with those marked that compute 16-bit floats in float32. A GPU multiplies them as they are."""
    excepted = {call.node for call in calls if call.traits.kind is Kind.HEAVY and device != CPU}
    widened = splice.widened_nodes(partition.nodes, ctx, excepted)
    return [replace(call, widened=call.node in widened) for call in calls]


def _upload(
    device: torch.device, weights: Weights, constant: NDArray[Any], form: Hashable, make: Callable[[], Tensor]
) -> Tensor:
    key = id(constant), form
    tensor = weights.get(key)
    if tensor is None:
        with splice.reading(constant):
            tensor = make().to(device, copy=True)
        tensor.__dict__["source"] = constant  # So that its id is not reused while the entry lives.
        weights[key] = tensor
    return tensor
