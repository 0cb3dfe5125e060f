"""The session's options that providers are told."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    """`splice.Context` says what each means."""

    threads: int
    bind_threads: bool
    optimization_level: int
    arena: bool
    memory_limit: int | None = field(default=None, kw_only=True)
    cache_dir: Path | None = field(default=None, kw_only=True)
    portable: bool = field(default=False, kw_only=True)
