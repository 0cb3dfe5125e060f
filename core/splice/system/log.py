"""A session's view of the `splice` logger."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from splice.system.defaults import defaults

_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)


@dataclass(frozen=True)
class Log:
    """Drops what is below one session's `log_severity_level`, without touching the logger that sessions share."""

    severity: int

    def wants(self, level: int) -> bool:
        return level >= _LEVELS[defaults.severity if self.severity < 0 else self.severity]

    def __call__(self, level: int, message: object) -> None:
        if self.wants(level):
            logging.getLogger("splice").log(level, "%s", message)


class Warnings:
    """The warnings that `explain()` lists. Each is logged once."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._seen: dict[str, None] = {}

    def add(self, warning: str) -> None:
        if warning not in self._seen:
            self._seen[warning] = None
            self._log(logging.WARNING, warning)

    def listed(self) -> list[str]:
        return list(self._seen)


class HeldWarnings:
    """The warnings of a plan that may yet be dropped. They are passed on only once it is kept."""

    def __init__(self) -> None:
        self._held: list[str] = []
        self._pass_on: Callable[[str], None] = self._held.append

    def __call__(self, warning: str) -> None:
        self._pass_on(warning)

    def release(self, warnings: Warnings) -> None:
        self._pass_on = warnings.add
        for warning in self._held:
            warnings.add(warning)
