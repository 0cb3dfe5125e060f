"""What is asked of LLVM beside compiling. Importing it takes 40 MiB, so a stored plan does without where it can."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from splice_fused.native.exclusive import in_llvm

_CPU_INFO = Path("/proc/cpuinfo")
_ARM_FEATURES = {"asimddp": "+dotprod", "bf16": "+bf16"}


def host() -> tuple[str, str, str]:
    """The triple, the name and the features of this CPU."""
    with in_llvm():
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot list them on every system.
            features = ""
        triple, name = llvm.get_process_triple(), llvm.get_host_cpu_name()
    return triple, name, ",".join(filter(None, [features, *_unlisted_features(triple)]))


def _unlisted_features(triple: str) -> list[str]:
    """The instructions for dot products of an ARM CPU, which Linux lists and LLVM does not."""
    with contextlib.suppress(OSError):
        if triple.startswith("aarch64"):
            words = _CPU_INFO.read_text(errors="replace").split()
            return [feature for word, feature in _ARM_FEATURES.items() if word in words]
    return []


def can_execute() -> bool:
    try:
        with in_llvm():
            llvm.check_jit_execution()
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError("There is no room to generate code") from None
        return False
    return True


def load(objects: Mapping[str, bytes]) -> dict[str, int]:
    """Link object files of any format, and give the address of the function that each is named after."""
    with in_llvm():
        for code in objects.values():
            _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
        _engine().finalize_object()
        return {name: _engine().get_function_address(name) for name in objects}


@cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.close = lambda: None  # A worker may still be running its code while Python exits.
    return engine
