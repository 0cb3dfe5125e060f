"""onnxruntime's calls that only tune it or concern its reporting. They are accepted, and do nothing."""

from __future__ import annotations

from typing import Any

from splice.ort.terms.devices import OrtAllocatorType as OrtAllocatorType  # Pickles name these three at this path.
from splice.ort.terms.devices import OrtMemoryInfo as OrtMemoryInfo
from splice.ort.terms.devices import OrtMemType as OrtMemType


def _ignore(*arguments: Any, **keywords: Any) -> None:
    """Does nothing. Splice reports no usage, and has no shared allocators or thread pools to tune."""


disable_telemetry_events = enable_telemetry_events = set_default_logger_verbosity = preload_dlls = _ignore
set_global_thread_pool_sizes = create_and_register_allocator = create_and_register_allocator_v2 = _ignore


class OrtArenaCfg:
    """The settings of an arena, as a dict or as the first four numbers. They are kept, and have no effect."""

    max_mem = 0
    arena_extend_strategy = -1
    initial_chunk_size_bytes = -1
    max_dead_bytes_per_chunk = -1
    initial_growth_chunk_size_bytes = -1
    max_power_of_two_extend_bytes = -1

    def __init__(self, *numbers: Any, **settings: Any) -> None:
        if numbers and isinstance(numbers[0], dict):
            vars(self).update(numbers[0])
        else:
            names = "max_mem", "arena_extend_strategy", "initial_chunk_size_bytes", "max_dead_bytes_per_chunk"
            vars(self).update(zip(names, numbers, strict=False), **settings)
