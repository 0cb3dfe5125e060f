"""onnxruntime's callback for log messages, as a handler of the logger `splice`."""

from __future__ import annotations

import logging
from collections.abc import Callable

from splice.ort.terms.errors import Misuse
from splice.system.defaults import set_default_logger_severity

Callback = Callable[[int, str, str, str, str], object]


class _Calling(logging.Handler):
    """While it is attached, the logger passes it every message and passes none on to its parents."""

    def __init__(self, logger: logging.Logger, callback: Callback) -> None:
        super().__init__()
        self._logger, self._callback = logger, callback
        self._before = logger.level, logger.propagate
        logger.setLevel(logging.DEBUG)  # Each session filters by its own severity.
        logger.propagate = False
        logger.addHandler(self)

    def detach(self) -> None:
        self._logger.removeHandler(self)
        level, self._logger.propagate = self._before
        self._logger.setLevel(level)

    def emit(self, record: logging.LogRecord) -> None:
        severity = min(max(record.levelno // logging.DEBUG - 1, 0), 4)
        try:
            self._callback(severity, record.name, "", f"{record.filename}:{record.lineno}", record.getMessage())
        except Exception:
            self.handleError(record)


def set_default_logger_callback(callback: Callback | None, severity: int = 2) -> None:
    """Send messages to `callback(severity, category, logid, code_location, message)`, or with None stop doing so."""
    if callback is not None and not callable(callback):
        raise Misuse(f"callback must be a function or None, but is {callback!r}.")
    if severity not in range(5):
        raise Misuse(f"The severity must be from 0 (debug) to 4 (fatal), but got {severity!r}.")
    logger = logging.getLogger("splice")
    for handler in list(logger.handlers):
        if isinstance(handler, _Calling):
            handler.detach()
    if callback is not None:
        set_default_logger_severity(severity)
        _Calling(logger, callback)
