"""What a user can set on a run."""

from __future__ import annotations

from dataclasses import dataclass

from splice.ort.terms.options import RunOptionsExtras


@dataclass(slots=True, kw_only=True, eq=False)
class RunOptions(RunOptionsExtras):
    """Settings for one or more runs."""

    terminate: bool = False
    """Stops the runs that were given these options: they raise `Terminated`. Any thread may set it."""
