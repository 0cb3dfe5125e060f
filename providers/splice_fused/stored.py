"""A kernel as plain values, and back. Neither way needs the graph, the code generator or LLVM."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice import Repetition
from splice_fused.callouts.blocking import Blocking
from splice_fused.callouts.draws import Draw
from splice_fused.callouts.resizing import Scaled, Taps
from splice_fused.callouts.results import AsDicts, KeptRows
from splice_fused.native import loader
from splice_fused.run.borders import Border, Bordered, Staged, bordered
from splice_fused.run.kernel import Facts, FusedKernel, Maker
from splice_fused.run.loops import Loop
from splice_fused.run.program import Listing
from splice_fused.run.runtime import Entries, Runtime
from splice_fused.sizes import Formula

State = dict[str, Any]

_CALLOUTS = {kind.__name__: kind for kind in (AsDicts, Blocking, Draw, KeptRows, Scaled, Taps)}


def saved(kernel: FusedKernel | Bordered | Staged, entries: Entries) -> State:
    stages = kernel.stages if isinstance(kernel, Staged) else [(kernel, [])]
    routines = list(filter(None, entries))
    states = [{**_saved_stage(each, routines), "reads": reads} for each, reads in stages]
    return {
        "stages": states,
        "outputs": kernel.outputs if isinstance(kernel, Staged) else None,
        "entries": tuple(entries),
        "code": {name: loader.object_file(name) for name in routines},
    }


def load_code(state: State) -> Entries:
    """Load the machine code, which must come before the kernel."""
    loader.load(state["code"])
    return Entries(*state["entries"])


def restored(
    state: State, runtime: Runtime, maker: Callable[[int], Maker], changed: Callable[[], None]
) -> FusedKernel | Bordered | Staged:
    """The kernel. `maker` gives that of a stage."""
    stages = [
        (_restored_stage(each, runtime, partial(maker, number), changed), each["reads"])
        for number, each in enumerate(state["stages"])
    ]
    return stages[0][0] if state["outputs"] is None else Staged(stages, state["outputs"])


def constants(state: State) -> Iterator[NDArray[Any]]:
    """The constants that the kernel's programs read."""
    for stage in state["stages"]:
        for program in stage["programs"]:
            yield from (part for part in program["listing"]["parts"] if not isinstance(part, str))


def _saved_stage(stage: FusedKernel | Bordered, routines: list[str]) -> State:
    """The stage's state. The names of its routines are added to `routines`."""
    kernel, border = (stage.kernel, stage.border) if isinstance(stage, Bordered) else (stage, Border([], [], [], []))
    leaving = [(position, _saved_callout(finish)) for position, finish in border.leaving]
    return {
        "facts": tuple(kernel.facts),
        "programs": [program for each in (kernel, *kernel.variants.values()) for program in _programs(each, routines)],
        "refusals": kernel.refusals,
        "border": border._asdict() | {"leaving": leaving},
    }


def _programs(kernel: FusedKernel, routines: list[str]) -> Iterator[State]:
    for winograd, kept in kernel.programs.items():
        for program in reversed(kept):
            loops = {how: loop for (own, how), loop in kernel.loops.items() if own is program}
            routines += (part for part in program.listing.parts if isinstance(part, str))
            routines += (loop.routine for loop in loops.values() if loop)
            plain = {tuple(how): loop and (loop.routine, _saved_formula(loop.pin)) for how, loop in loops.items()}
            listing = _saved_listing(program.listing)
            yield {"shared": kernel.facts.shared, "winograd": winograd, "listing": listing, "loops": plain}


def _restored_stage(
    state: State, runtime: Runtime, maker: Callable[[], Maker], changed: Callable[[], None]
) -> FusedKernel | Bordered:
    kernel = FusedKernel(Facts(*state["facts"]), runtime, maker, changed)
    kernel.refusals = state["refusals"]
    for each in state["programs"]:
        program = kernel.variant(each["shared"]).add(_restored_listing(each["listing"]), each["winograd"])
        for how, loop in each["loops"].items():
            kernel.loops[program, Repetition(*how)] = loop and Loop(loop[0], _formula(*loop[1]), runtime.threads)
    leaving = [(position, _callout(*finish)) for position, finish in state["border"]["leaving"]]
    return bordered(kernel, Border(**state["border"] | {"leaving": leaving}))


def _saved_listing(listing: Listing) -> State:
    # As bytes, the table stays apart from the weights, which plans for other numbers of threads then share.
    return listing._asdict() | {
        "measure": _saved_formula(listing.measure),
        "tables": [(_saved_callout(make), count, volatile) for make, count, volatile in listing.tables],
        "words": listing.words.tobytes(),
        "bases": listing.bases.tobytes(),
    }


def _restored_listing(state: State) -> Listing:
    converted: State = {
        "measure": _formula(*state["measure"]),
        "tables": [(_callout(*make), count, volatile) for make, count, volatile in state["tables"]],
        "words": np.frombuffer(state["words"], np.int64),
        "bases": np.frombuffer(state["bases"], np.int64),
    }
    return Listing(**state | converted)


def _saved_formula(formula: Formula) -> tuple[str, State, Sequence[Any]]:
    return formula.source, {name: _saved_callout(each) for name, each in formula.functions.items()}, formula.lists


def _formula(source: str, functions: State, lists: Sequence[Any]) -> Formula:
    return Formula(source, {name: _callout(*each) for name, each in functions.items()}, lists)


def _saved_callout(callout: Any) -> tuple[str, list[Any]]:
    return type(callout).__name__, [getattr(callout, each.name) for each in fields(callout) if each.init]


def _callout(kind: str, values: Sequence[Any]) -> Any:
    return _CALLOUTS[kind](*values)
