"""How the option `precision` is carried out on a CPU."""

from __future__ import annotations

import logging
from functools import cache
from pathlib import Path

import numpy as np

from splice_fused.generate import jit
from splice_fused.generate.bfloats import BothWays
from splice_fused.layout.schedule import Rounding
from splice_fused.native import loader
from splice_fused.native.target import Target


def rounding(precision: str, target: Target, cache_dir: Path | None) -> Rounding:
    if precision == "float32":
        return "nothing"
    return "operands" if target.bfloat_dot and _agrees_with_twin(target, cache_dir) else "weights"


@cache
def _agrees_with_twin(target: Target, cache_dir: Path | None) -> bool:
    """Whether the instruction gives what its twin does, on numbers whose sums need no rounding."""
    routine = BothWays()
    name = jit.loaded([routine], target, cache_dir)[routine]
    numbers = (np.arange(4 * target.lanes, dtype=np.float32) * 37 % 101 - 50) / 4
    numbers[[2, 5]] = np.inf, np.nan
    vectors = np.full((4, target.lanes), 0.75, np.float32)
    vectors[:2].view(np.uint16)[...] = numbers.view(np.uint32).reshape(2, -1) >> 16
    loader.function(name)(vectors[:2].ctypes.data, vectors[2:].ctypes.data)
    if not (agrees := np.array_equal(vectors[2], vectors[3], equal_nan=True)):
        logging.getLogger("splice").warning("This CPU's bfloat16 instruction gives wrong sums, so it is not used.")
    return agrees
