"""A session's view of the `splice` logger."""

import logging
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
