"""Ask the operating system for room, and hand freed memory back to it."""

import ctypes
import mmap
import sys

_LOADING_BYTES = 16 << 20  # A few times what onnx's schemas take.


def check_room_to_load() -> None:
    """Raise MemoryError if the address space is nearly used up. onnx's C++ would end the process there."""
    try:
        mmap.mmap(-1, _LOADING_BYTES).close()
    except OSError:
        raise MemoryError from None


def release_memory() -> None:
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # glibc keeps freed blocks that lie below a live one.
