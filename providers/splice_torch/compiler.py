"""From a partition's calls to its program."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from onnx_ir import Value

import splice
import splice_torch.ops  # noqa: F401  Fills the table.
from splice_torch.builder import Builder, Side
from splice_torch.calls import Call, label_of
from splice_torch.memory import CPU, typed_exhaustion
from splice_torch.options import Options
from splice_torch.passes import convolutions, int4, linears, onednn, patterns, precision, recurrences, relus
from splice_torch.passes.reuse import reusing
from splice_torch.program import Program
from splice_torch.settings import affordable_threads, limited_threads
from splice_torch.weights import Weights


class Compiled(NamedTuple):
    program: Program
    fed: Sequence[int]
    """The positions, among the partition's inputs, of those that the program takes."""
    host_inputs: Sequence[bool]
    """For each of those, whether it arrives on the host."""
    open_axes: Sequence[Sequence[int] | None]
    """For each of those, the axes whose sizes may change. None if its rank is not known."""
    host_outputs: Sequence[bool]
    name: str


def compile_for_inference(
    partition: splice.Partition, calls: list[Call], ctx: splice.Context, options: Options, weights: Weights
) -> Compiled:
    with _loading(ctx, options.device):
        calls = _fused_and_widened(partition, calls, ctx, options.device)
        if options.low_type:
            calls = precision.lowered(calls, ctx, options.low_type, options.device)
        calls = [int4.keeping_packed(call, ctx, options.device) or call for call in calls]
        calls = [recurrences.flattened(call, ctx, options.device) or call for call in calls]
        calls = linears.prepared(calls, ctx, options, joining=_may_fuse(ctx))
        calls = convolutions.prepared(calls, partition.outputs, ctx, options, folding=_may_fuse(ctx))
        if _may_fuse(ctx) and not options.compile:
            calls = onednn.with_gelus(relus.delayed(calls, partition.outputs, ctx), partition.outputs)
            calls = list(reusing(calls, partition.outputs))
        one_side = options.device == CPU and not options.compile
        return _built(partition, calls, ctx, Builder(options.device, ctx, weights, one_side))


def compile_for_training(
    partition: splice.Partition, calls: list[Call], ctx: splice.Context, device: torch.device, weights: Weights
) -> Compiled:
    """Its program can be differentiated."""
    with _loading(ctx, device):
        calls = _fused_and_widened(partition, calls, ctx, device)
        if _may_fuse(ctx):
            calls = list(reusing(calls, partition.outputs))
        return _built(partition, calls, ctx, Builder(device, ctx, weights, one_side=device == CPU))


@contextmanager
def _loading(ctx: splice.Context, device: torch.device) -> Iterator[None]:
    with limited_threads(affordable_threads(ctx.threads)), typed_exhaustion(device), torch.inference_mode(False):
        yield
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()  # A run may use the weights on another stream.


def _may_fuse(ctx: splice.Context) -> bool:
    return ctx.optimization_level >= splice.GraphOptimizationLevel.ORT_ENABLE_EXTENDED


def _fused_and_widened(
    partition: splice.Partition, calls: list[Call], ctx: splice.Context, device: torch.device
) -> list[Call]:
    return precision.widening(
        patterns.fuse(calls, partition.outputs, ctx) if _may_fuse(ctx) else calls, partition, ctx, device
    )


def _built(partition: splice.Partition, calls: Sequence[Call], ctx: splice.Context, builder: Builder) -> Compiled:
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

    return Compiled(
        builder.program(sided(inputs), calls, sided(outputs)),
        fed,
        host_inputs=[value in hosted for value in inputs],
        open_axes=list(map(_open_axes, inputs)),
        host_outputs=[value in hosted for value in outputs],
        name=label_of(partition.nodes[0]),
    )


def _open_axes(value: Value) -> list[int] | None:
    return None if value.shape is None else [i for i, size in enumerate(value.shape) if not isinstance(size, int)]
