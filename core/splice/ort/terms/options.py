"""The parts of `SessionOptions` and `RunOptions` that are there only because onnxruntime has them."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from splice.errors import InvalidArgument
from splice.ort.terms.entries import check_entry


class ExecutionMode(enum.IntEnum):
    """A tuning hint of onnxruntime's. It has no effect."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    """A tuning hint of onnxruntime's. It has no effect."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _NoEntry(InvalidArgument, RuntimeError):
    """The options lack a config entry. It is a RuntimeError too, as in onnxruntime."""


@dataclass(slots=True, kw_only=True)
class SessionOptionsExtras:
    """onnxruntime's config entries, and its tuning hints, which are kept and have no effect."""

    inter_op_num_threads: int = field(default=0, repr=False)
    execution_mode: ExecutionMode = field(default=ExecutionMode.ORT_SEQUENTIAL, repr=False)
    execution_order: ExecutionOrder = field(default=ExecutionOrder.DEFAULT, repr=False)
    enable_mem_pattern: bool = field(default=True, repr=False)
    enable_mem_reuse: bool = field(default=True, repr=False)
    use_deterministic_compute: bool = field(default=False, repr=False)
    use_per_session_threads: bool = field(default=True, repr=False)
    log_verbosity_level: int = field(default=0, repr=False)
    logid: str = field(default="", repr=False)
    # It is replaced and never changed, so that copies of the options can share it.
    _entries: Mapping[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_provider(self: Any, provider_name: str, provider_options: Mapping[str, Any]) -> None:
        """`append_provider`, as onnxruntime spells it."""
        self.append_provider(provider_name, **provider_options)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Give one of onnxruntime's settings. It is honoured, refused, or ignored if it is a tuning hint."""
        _check_strings(key, value)
        check_entry(key, value)
        self._entries = {**self._entries, key: value}

    def get_session_config_entry(self, key: str) -> str:
        """The value that was added under that key."""
        return _looked_up(self._entries, key)


@dataclass(slots=True, kw_only=True, eq=False)
class RunOptionsExtras:
    """onnxruntime's settings for a run. They are kept, and have no effect."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _entries: Mapping[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Keep one of onnxruntime's settings. All of them are tuning hints."""
        _check_strings(key, value)
        self._entries = {**self._entries, key: value}

    def get_run_config_entry(self, key: str) -> str:
        """The value that was added under that key."""
        return _looked_up(self._entries, key)


def _check_strings(key: object, value: object) -> None:
    if not (isinstance(key, str) and isinstance(value, str)):
        raise InvalidArgument(f"A config entry is two strings, but got {key!r} and {value!r}.")


def _looked_up(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise _NoEntry(f"The options have no config entry {key!r}. Add it first.")
    return entries[key]
