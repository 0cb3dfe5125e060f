"""From a routine to its address in this process."""

from __future__ import annotations

import errno
import hashlib
import mmap
from collections.abc import Iterable
from functools import cache as memoize
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from splice_fused.generate import cache
from splice_fused.generate.code import Code, Routine
from splice_fused.generate.exclusive import in_llvm, lock
from splice_fused.generate.target import Target

_LLVM_BYTES = 32 << 20  # A few times what the largest routine takes to compile.

_addresses: dict[tuple[Routine, Target], int] = {}


def can_execute() -> bool:
    """Whether this process may run code that it has made. systemd and SELinux can forbid it."""
    try:
        with in_llvm():
            llvm.check_jit_execution()
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError("There is no room to generate code") from None
        return False
    return True


def address_of(routine: Routine, target: Target) -> int:
    """The address of the routine's machine code, which is loaded or compiled if need be."""
    if (routine, target) not in _addresses:
        prepare([routine], target)
    return _addresses[routine, target]


def prepare(routines: Iterable[Routine], target: Target) -> None:
    """Load the routines' code into this process, from the cache or by compiling it.

    Code is shared by all sessions and never unloaded: there is little of it, since sizes are not part of it.
    """
    with lock:
        names = {each: _name(each, target) for each in set(routines) if (each, target) not in _addresses}
        if not names:
            return
        codes = [_cached_code(routine, target, name) for routine, name in names.items()]
        check_room()
        with in_llvm():
            for code in codes:
                _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _addresses.update(((each, target), _engine().get_function_address(name)) for each, name in names.items())


def _cached_code(routine: Routine, target: Target, name: str) -> bytes:
    code = cache.read(name)
    if code is None:
        check_room()
        with in_llvm():
            code = object_code(routine, target, name)
        cache.write(name, code)
    return code


def check_room() -> None:
    """Raise MemoryError if a limit on the address space leaves too little for LLVM, which would end the process."""
    try:
        mmap.mmap(-1, _LLVM_BYTES).close()
    except OSError:
        raise MemoryError("There is no room to generate code") from None


def _name(routine: Routine, target: Target) -> str:
    """The routine's symbol, which is also its key in the cache."""
    key = hashlib.sha256(repr((_generator_version(), routine, target)).encode()).hexdigest()[:40]
    return f"{type(routine).__name__}_{key}"


def object_code(routine: Routine, target: Target, name: str) -> bytes:
    """Compile the routine to an object file that defines the function `name`."""
    k = Code(name, routine.parameters, target)
    routine.emit(k)
    machine = _machine(target)
    context = llvm.create_context()
    with llvm.parse_assembly(k.finish(), context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # The kernels are already vectorised and unrolled. These passes only put variables in registers and tidy up.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)))
        return machine.emit_object(module)


@memoize
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(target.cpu, target.features, opt=2, jit=True)


@memoize
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.close = lambda: None  # A worker may still be running its code while Python exits.
    return engine


@memoize
def _generator_version() -> str:
    """What the code depends on besides routine and target: this folder's source, and LLVM's release."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py*")) if path.is_file())
    return f"{hashlib.sha256(sources).hexdigest()} {llvmlite.__version__} {llvm.llvm_version_info}"
