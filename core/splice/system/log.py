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
