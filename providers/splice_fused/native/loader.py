"""The routines that this process has loaded, by their names. A name stands for one piece of code, on any machine.

Code is shared by all sessions and never unloaded: there is little of it, since sizes are not part of it.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
from collections.abc import Callable, Mapping

from splice_fused.native import cpu
from splice_fused.native.elf import Image
from splice_fused.native.exclusive import lock

Native = Callable[[int, int], int]

_LLVM_BYTES = 32 << 20  # A few times what the largest routine takes to compile.

_loaded: dict[str, tuple[int, bytes]] = {}


def load(objects: Mapping[str, bytes]) -> None:
    """Load the object files, each of which defines the function of its name."""
    with lock:
        new = {name: code for name, code in objects.items() if name not in _loaded}
        addresses = _link(new) if cpu.IS_X86_LINUX else {}
        if rest := {name: code for name, code in new.items() if name not in addresses}:
            check_room()
            addresses |= cpu.llvm().load(rest)
        _loaded.update((name, (addresses[name], code)) for name, code in new.items())


def address(name: str) -> int:
    return _loaded[name][0]


def object_file(name: str) -> bytes:
    return _loaded[name][1]


def function(name: str, *, brief: bool = False) -> Native:
    """A routine of two parameters as a Python function. A call releases the GIL, unless it is `brief`."""
    prototype = ctypes.PYFUNCTYPE if brief else ctypes.CFUNCTYPE
    return prototype(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)(address(name))


def can_execute() -> bool:
    """Whether this process may run code that it has made. systemd and SELinux can forbid it."""
    if not cpu.IS_X86_LINUX:
        return cpu.llvm().can_execute()
    try:
        start = _map(1)
    except MemoryError:
        raise MemoryError("There is no room to generate code") from None
    try:
        return _make_executable(start, 1)
    finally:
        _libc().munmap(ctypes.c_void_p(start), ctypes.c_size_t(1))


def check_room() -> None:
    """Raise MemoryError if a limit on the address space leaves too little for LLVM, which would end the process."""
    try:
        mmap.mmap(-1, _LLVM_BYTES).close()
    except OSError:
        raise MemoryError("There is no room to generate code") from None


def _link(objects: Mapping[str, bytes]) -> dict[str, int]:
    """Load those that need no full linker."""
    image = Image()
    offsets = {name: offset for name, code in objects.items() if (offset := image.add(code)) is not None}
    if not offsets:
        return {}
    start = _map(len(image.data))
    ctypes.memmove(start, bytes(image.at(start)), len(image.data))
    if not _make_executable(start, len(image.data)):
        raise PermissionError("This process may not make memory executable.")
    return {name: start + offset for name, offset in offsets.items()}


def _map(size: int) -> int:
    """The address of new pages. Python's own mapping would go at exit, while a worker may still be running in it."""
    libc, access, kind = _libc(), mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    libc.mmap.restype = ctypes.c_ssize_t
    start = libc.mmap(None, ctypes.c_size_t(size), access, kind, -1, ctypes.c_ssize_t(0))
    if start == -1:
        raise MemoryError("There is no room to load code")
    return start


def _make_executable(start: int, size: int) -> bool:
    refused = _libc().mprotect(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_EXEC)
    if refused and ctypes.get_errno() == errno.ENOMEM:
        raise MemoryError("There is no room to load code")
    return not refused


def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
