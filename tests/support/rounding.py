"""The ways in which fused carries out precision="bfloat16", each on any CPU."""

import contextlib
from unittest import mock

import ml_dtypes
import numpy as np

from splice_fused.layout import panels
from splice_fused.link import kernels
from splice_fused.native.target import runnable_targets

WAYS = ["instruction", "twin", "weights"]


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


@contextlib.contextmanager
def forced(way):
    """Gives the provider's options. Where the CPU lacks the instruction, the twin stands in for it."""
    with (
        mock.patch.object(kernels, "rounding", lambda *_: "weights" if way == "weights" else "operands"),
        mock.patch.object(panels, "_MIN_NARROWED", 1),
    ):
        target = runnable_targets()[:2][-1] if way == "twin" else None
        yield {"precision": "bfloat16", "guard_pages": True, "target": target}
