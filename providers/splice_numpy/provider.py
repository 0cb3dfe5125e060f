"""The table of operators, run silently and within the session's thread budget."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from onnx_ir import Node

import splice
import splice_numpy.ops  # noqa: F401  Fills the table.
from splice_numpy import blas
from splice_numpy.table import table


class NumpyProvider:
    def claim(self, free: Sequence[Node], ctx: splice.Context) -> Iterable[splice.Claim | splice.Decline]:
        return table.claim(free, ctx)

    def infer_outputs(self, node: Node, ctx: splice.Context) -> Sequence[tuple[Any, Any]] | None:
        return table.infer_outputs(node, ctx)

    def compile(self, partition: splice.Partition, ctx: splice.Context) -> splice.Kernel:
        kernel = table.compile(partition, ctx)
        if any(table.find(node, ctx).traits.blas for node in partition.nodes):
            kernel = blas.with_threads(ctx.threads, kernel)
        return np.errstate(all="ignore")(kernel)
