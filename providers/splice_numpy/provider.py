"""The table of operators, run silently and within the session's thread budget."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from onnx_ir import Node
from threadpoolctl import ThreadpoolController

import splice
import splice_numpy.ops  # noqa: F401  Fills the table.
from splice_numpy.table import BLAS_OPERATORS, table


class NumpyProvider:
    def claim(self, free: Sequence[Node], ctx: splice.Context) -> Iterable[splice.Claim | splice.Decline]:
        return table.claim(free, ctx)

    def compile(self, partition: splice.Partition, ctx: splice.Context) -> splice.Kernel:
        kernel, threads = table.compile(partition, ctx), ctx.threads
        uses_blas = any(node.op_type in BLAS_OPERATORS for node in partition.nodes)

        def run(inputs: Sequence[Any]) -> Sequence[Any]:
            with _blas().limited(threads):
                return kernel(inputs)

        return np.errstate(all="ignore")(run if uses_blas else kernel)


class _Blas:
    """BLAS has one thread count for the process. It is lowered while kernels run, and restored after the last."""

    def __init__(self) -> None:
        self._libraries = ThreadpoolController().select(user_api="blas").lib_controllers
        self._lock = threading.Lock()
        self._users = 0
        self._before: list[int] = []

    @contextmanager
    def limited(self, threads: int) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._before = [library.num_threads or 1 for library in self._libraries]
            self._users += 1
            self._set([min(threads, before) for before in self._before])
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._set(self._before)

    def _set(self, counts: list[int]) -> None:
        for library, count in zip(self._libraries, counts, strict=True):
            library.set_num_threads(count)


_blas = cache(_Blas)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_blas.cache_clear)  # The thread that held its lock is gone.
