"""What goes with one request through the compiler, and through those of its bodies."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from splice.contract import Context, Kernel, Partition
from splice.runtime.plan import PlannedPartition, PlanRequest, Warn
from splice.runtime.runner import Services

if TYPE_CHECKING:
    Recall = Callable[
        [PlanRequest, Mapping[str, str], PlannedPartition, Partition, Context], tuple[PlannedPartition, Kernel] | None
    ]
    """Gives a stored kernel for a partition, if there is one. It is told the types of the graph's tensors in words."""


def unheard() -> None:
    """The `changed` of kernels that nobody stores."""


class Job(NamedTuple):
    services: Services
    """What the bodies run with."""
    warn: Warn
    changed: Callable[[], None] = unheard
    recall: Recall | None = None
