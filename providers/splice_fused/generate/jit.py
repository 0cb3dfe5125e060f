"""From a routine to its code in this process."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from functools import cache as memoize
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from splice_fused.generate import cache
from splice_fused.generate.code import Code, Routine
from splice_fused.native import loader
from splice_fused.native.exclusive import in_llvm, lock
from splice_fused.native.target import Target

_names: dict[tuple[Routine, Target], str] = {}


def loaded(routines: Iterable[Routine], target: Target, cache_dir: Path | None) -> dict[Routine, str]:
    """Load the routines' code, from the cache or by compiling it, and give the names under which the loader has it."""
    wanted = dict.fromkeys(routines)
    with lock:
        new = {each: _name(each, target) for each in wanted if (each, target) not in _names}
        loader.load({name: _cached_code(routine, target, name, cache_dir) for routine, name in new.items()})
        _names.update(((each, target), name) for each, name in new.items())
        return {each: _names[each, target] for each in wanted}


def _cached_code(routine: Routine, target: Target, name: str, cache_dir: Path | None) -> bytes:
    code = cache.read(cache_dir, name)
    if code is None:
        loader.check_room()
        with in_llvm():
            code = object_code(routine, target, name)
        cache.write(cache_dir, name, code)
    return code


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
def _generator_version() -> str:
    """What the code depends on besides routine and target: `generate`, `native`, and LLVM's release."""
    paths = [path for folder in ("generate", "native") for path in (Path(__file__).parents[1] / folder).glob("*.py*")]
    sources = b"".join(path.read_bytes() for path in sorted(paths) if path.is_file())
    return f"{hashlib.sha256(sources).hexdigest()} {llvmlite.__version__} {llvm.llvm_version_info}"
