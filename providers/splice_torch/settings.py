"""torch's thread count and precision, set for the length of a kernel and then put back."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial

import torch

import splice

_POLL_SECONDS = 0.0005
_OPERATIONS = ("matmul", "conv", "rnn")
_THREAD_BYTES = 80 << 20  # The address space of a thread's stack and of its arena in glibc.
_FIRST_PROCESS = os.getpid()  # Unlike a fork handler, comparing with it also notices a fork made by C code.


@cache
def _runtime() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)  # Symbols are looked up in the libraries that it links, too.


def affordable_threads(count: int) -> int:
    """`count`, or 1 if a limit on the address space leaves no room for that many. OpenMP would end the process."""
    if sys.platform == "linux":
        try:
            mmap.mmap(-1, count * _THREAD_BYTES, flags=mmap.MAP_PRIVATE, prot=0).close()
        except OSError:
            return 1
    return count


@contextmanager
def limited_threads(count: int) -> Iterator[None]:
    """Hold the calling thread's work to `count` threads.

    OpenMP and MKL keep a count per thread. torch.set_num_threads would reach others, and empty oneDNN's cache.
    """
    if os.getpid() != _FIRST_PROCESS:  # After a fork, OpenMP would wait for ever for the parent's threads.
        count = 1
    before = torch.get_num_threads()
    set_openmp = getattr(_runtime(), "omp_set_num_threads", torch.set_num_threads)
    set_mkl = getattr(_runtime(), "MKL_Set_Num_Threads_Local", int)
    mkl_before = 0  # MKL then follows its count for the whole process.

    def restore() -> None:
        set_mkl(mkl_before)
        set_openmp(before)

    try:
        set_openmp(count)
        mkl_before = set_mkl(count)
        yield
        restore()
    except BaseException:  # Unlike `finally`, this also finishes a `restore` that Ctrl-C has cut short.
        restore()
        raise


def without_autocast(kind: str) -> AbstractContextManager[None]:
    if not torch.is_autocast_enabled(kind):
        return nullcontext()
    return _switched_off(partial(torch.set_autocast_enabled, kind))


def without_inference_mode() -> AbstractContextManager[object]:
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


def without_gradients() -> AbstractContextManager[None]:
    return _switched_off(torch.set_grad_enabled) if torch.is_grad_enabled() else nullcontext()


@contextmanager
def _switched_off(switch: Callable[[bool], object]) -> Iterator[None]:
    """Turn off one of the calling thread's modes. torch's own context managers can be left halfway by Ctrl-C."""
    try:
        switch(False)
        yield
        switch(True)
    except BaseException:  # As in `limited_threads`.
        switch(True)
        raise


class Precision:
    """The switches of one of torch's backends, which the whole process shares.

    Kernels that want the same setting run together, and others wait.
    """

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._users: set[object] = set()
        self._setting = ""
        self._before: list[tuple[str, str]] = []
        self._lock = splice.ForkSafeLock(in_child=self._reset)

    def _reset(self) -> None:
        self._users.clear()
        self._leave(None)

    @contextmanager
    def at(self, setting: str) -> Iterator[None]:
        user = object()
        try:
            while not self._join(user, setting):
                time.sleep(_POLL_SECONDS)
            yield
            self._leave(user)
        except BaseException:  # As in `limited_threads`.
            self._leave(user)
            raise

    def _join(self, user: object, setting: str) -> bool:
        with self._lock:
            if not self._users:
                self._setting = setting
                self._switch()
            if self._setting == setting:
                self._users.add(user)
            return user in self._users

    def _switch(self) -> None:
        """Set the switches so that they can be put back exactly.

        A switch without a setting of its own reads as the one above it, and would stop following that if what it read
        were written back. So the one above is set first. Those that then still differ have settings of their own.
        """
        fine = ("ieee", "none") if self._setting == "ieee" else (self._setting,)
        for operation in _OPERATIONS:
            if _read(self._backend, operation) not in fine and not self._before:
                self._change("all", _own_setting(self._backend))
            if (old := _read(self._backend, operation)) not in fine:
                self._change(operation, old)

    def _change(self, operation: str, old: str) -> None:
        self._before.append((operation, old))
        _write(self._backend, operation, self._setting)

    def _leave(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            if not self._users:
                for operation, old in self._before:
                    if _read(self._backend, operation) == self._setting:  # Else the program has set it meanwhile.
                        _write(self._backend, operation, old)
                self._before = []


class _CudnnAttention:
    """torch's switch for cuDNN's attention, which is the fastest but takes tenths of a second for each new shape."""

    def __init__(self) -> None:
        self._users: set[object] = set()
        self._was_on = False
        self._lock = splice.ForkSafeLock()

    @contextmanager
    def off(self) -> Iterator[None]:
        user = object()
        try:
            with self._lock:
                self._users.add(user)
                if torch._C._get_cudnn_sdp_enabled():
                    self._was_on = True
                    torch._C._set_sdp_use_cudnn(False)
            yield
            self._leave(user)
        except BaseException:  # As in `limited_threads`.
            self._leave(user)
            raise

    def _leave(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            if self._was_on and not self._users:
                torch._C._set_sdp_use_cudnn(True)
                self._was_on = False


def _own_setting(backend: str) -> str:
    """The setting of the backend's switch for all operations, and not the one that it inherits."""
    general = _read("generic", "all")
    if general == "none":
        return _read(backend, "all")
    try:
        _write("generic", "all", "none")
        return _read(backend, "all")
    finally:
        _write("generic", "all", general)


# The attributes of torch.backends call these. They are slower, and the one for all of mkldnn writes the general switch.
_read, _write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
CPU_PRECISION, CUDA_PRECISION = Precision("mkldnn"), Precision("cuda")
CUDNN_ATTENTION = _CudnnAttention()

exclusive = splice.ForkSafeLock()
"""Held while a graph is compiled or captured. Each concerns the whole process, and compiling would spoil a capture."""
