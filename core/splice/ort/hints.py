"""onnxruntime's calls that only tune it or concern its reporting. They are accepted, and do nothing."""

from __future__ import annotations

import enum
from typing import Any


def _ignore(*arguments: Any, **keywords: Any) -> None:
    """Does nothing. Splice reports no usage, and has no shared allocators or thread pools to tune."""


disable_telemetry_events = enable_telemetry_events = set_default_logger_verbosity = preload_dlls = _ignore
set_global_thread_pool_sizes = create_and_register_allocator = create_and_register_allocator_v2 = _ignore


class OrtArenaCfg:
    __init__ = _ignore


class OrtMemoryInfo:
    __init__ = _ignore


class OrtAllocatorType(enum.IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(enum.IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = CPU = -1
    DEFAULT = 0
