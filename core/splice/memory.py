"""Hand freed memory back to the operating system."""

import ctypes
import gc
import sys


def release_memory() -> None:
    gc.collect()  # Graphs are cyclic, and their values hold the weights.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # glibc keeps freed blocks that lie below a live one.
