"""The vector targets that this CPU can run."""

from splice_fused.native.target import runnable_targets

RUNNABLE = runnable_targets() or [None]
