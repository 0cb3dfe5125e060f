"""A cap on retries. Ray Data tries a task again without end if its process dies, and has no lasting setting for it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray

from splice.errors import Fail

RETRIES = 5  # A part that ends this many workers would end them all.


@dataclass(frozen=True)
class Attempts:
    """How often each piece of work has been begun, on any node."""

    tally: Any
    limit: int

    def begin(self, work: str) -> None:
        """Count one more attempt at the work that these words describe. Raises Fail if there have been enough."""
        if ray.get(self.tally.add.remote(work)) > self.limit:
            raise Fail(
                f"A Ray worker died {self.limit} times while {work}. It may lack memory, or a provider may crash. "
                f"Lower --batch-size or --workers, or run without --ray to see the cause."
            )


@contextmanager
def counting_attempts(node: Mapping[str, str]) -> Iterator[Attempts]:
    """Keep the count in an actor on the node that has these labels."""

    class Tally:  # A local class travels by value, so that its process need not import Splice.
        def __init__(self) -> None:
            self._counts = Counter[str]()

        def add(self, work: str) -> int:
            self._counts[work] += 1
            return self._counts[work]

    tally = ray.remote(Tally).options(num_cpus=0, label_selector=node).remote()
    try:
        yield Attempts(tally, 1 + RETRIES)
    finally:
        ray.kill(tally)
