"""What this CPU is. On x86-64 Linux that is told without LLVM."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from splice_fused.native.imports import importing

IS_X86_LINUX = sys.platform == "linux" and os.uname().machine == "x86_64" and sys.maxsize > 2**32

_MODEL_KEYS = ("vendor_id", "cpu family", "model")


def llvm() -> Any:
    """The module `native.llvm`."""
    with importing:
        return importlib.import_module("splice_fused.native.llvm")


@cache
def identity() -> tuple[str, frozenset[str]]:
    """The CPU's model, and its features. Those of the named targets are spelled as in LLVM, without the sign."""
    with contextlib.suppress(OSError, KeyError, AttributeError):
        if IS_X86_LINUX:
            fields = _first_processor()
            # An emulator such as Valgrind has less than the file lists. numpy asks the CPU itself.
            asked = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
            lacking = {name.lower() for name, present in asked.items() if not present}
            return " ".join(fields[key] for key in _MODEL_KEYS), frozenset(fields["flags"].split()) - lacking
    triple, name, features = llvm().host()
    present = {each[1:] for each in features.split(",") if each.startswith("+")}
    return f"{triple} {name}", frozenset(present | ({"neon"} if triple.startswith(("aarch64", "arm64")) else set()))


def _first_processor() -> dict[str, str]:
    fields = {}
    with open("/proc/cpuinfo", "rb") as file:
        while line := file.readline().decode(errors="replace").strip():
            key, _, value = line.partition(":")
            fields[key.strip()] = value.strip()
    return fields


@cache
def l2_bytes() -> int:
    """One core's second-level cache. It tunes block sizes and never changes a result."""
    try:
        size = int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().removesuffix("K")) << 10
    except (OSError, ValueError):
        size = 512 << 10
    return min(max(size, 256 << 10), 2 << 20)
