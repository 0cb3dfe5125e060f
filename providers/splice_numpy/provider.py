"""The table of operators, run silently and within the session's thread budget."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

import splice
from splice_numpy.imports import importing

if TYPE_CHECKING:
    from onnx_ir import Node

_EXTRAS = ("PIL", "gguf")  # Some operators are claimed only if these are installed.


@cache
def filled_table() -> splice.OpTable:
    """The operators are imported when they are first needed. A stored plan often has none of them."""
    with importing:
        import splice_numpy.ops  # noqa: F401  Fills the table.
        from splice_numpy.table import table
    return table


class NumpyKernel:
    """The table's kernel, without numpy's warnings. If it `multiplies` matrices, BLAS is held to `threads`."""

    def __init__(self, inner: splice.Kernel, multiplies: bool, threads: int) -> None:
        self.inner, self.multiplies = inner, multiplies
        with importing:
            from splice_numpy import blas
        self._run = blas.with_threads(threads, inner) if multiplies else inner

    @np.errstate(all="ignore")
    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return self._run(inputs)


class NumpyProvider:
    def claim(self, free: Sequence[Node], ctx: splice.Context) -> Iterable[splice.Claim | splice.Decline]:
        return filled_table().claim(free, ctx) if free else []

    def infer_outputs(self, node: Node, ctx: splice.Context) -> Sequence[tuple[Any, Any]] | None:
        return filled_table().infer_outputs(node, ctx)

    def compile(self, partition: splice.Partition, ctx: splice.Context) -> splice.Kernel:
        table = filled_table()
        multiplies = any(table.find(node, ctx).traits.blas for node in partition.nodes)
        return NumpyKernel(table.compile(partition, ctx), multiplies, ctx.threads)

    def fingerprints(self) -> list[str]:
        with importing:
            return [" ".join(name for name in _EXTRAS if importlib.util.find_spec(name))]

    def save(self, kernel: NumpyKernel) -> Any:
        saved = filled_table().save(kernel.inner)
        return saved and [saved, kernel.multiplies]

    def load(self, saved: Any, ctx: splice.LoadContext) -> splice.Kernel:
        inner, multiplies = saved
        return NumpyKernel(filled_table().load(inner, ctx), multiplies, ctx.threads)
