"""The parts of `SessionOptions` and `RunOptions` that are there only because onnxruntime has them."""

from __future__ import annotations

import enum
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from splice.errors import InvalidArgument
from splice.ort.terms.adapters import Adapter
from splice.ort.terms.entries import check_entry
from splice.ort.terms.errors import Misuse


class ExecutionMode(enum.IntEnum):
    """A tuning hint of onnxruntime's. It has no effect."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    """A tuning hint of onnxruntime's. It has no effect."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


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
    # These are replaced and never changed, so that copies of the options can share them.
    _entries: Mapping[str, str] = field(default_factory=dict, init=False, repr=False)
    _files: Mapping[str, bytes] = field(default_factory=dict, init=False, repr=False)

    def __setstate__(self, state: Any) -> None:
        _restore(self, state, _files={}, cache_dir=None)

    def add_provider(self: Any, provider_name: str, provider_options: Mapping[str, Any]) -> None:
        """`append_provider`, as onnxruntime spells it."""
        self.append_provider(provider_name, **provider_options)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Give the contents of the model's external data files, under the names by which the model refers to them.

        The first `length` bytes of each buffer count. They are copied, unless they are the whole of a `bytes`.
        """
        if isinstance(names, str) or not len(names) == len(buffers) == len(lengths):
            raise Misuse("names, buffers and lengths must be lists with one item for each file.")
        files = dict(self._files)
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            if file_key(name) in files:
                raise Misuse(f"The options already have the file {name!r}. Add each file once.")
            files[file_key(name)] = _contents(name, buffer, length)
        self._files = files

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
    """onnxruntime's settings for a run. All but the adapters are kept, and have no effect."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _entries: Mapping[str, str] = field(default_factory=dict, init=False, repr=False)
    _adapters: tuple[Adapter, ...] = field(default=(), init=False, repr=False)

    def __setstate__(self, state: Any) -> None:
        _restore(self, state, _adapters=())

    def add_active_adapter(self, adapter: Adapter) -> None:
        """Feed the parameters of a `LoraAdapter` to each run that is given these options."""
        if not isinstance(adapter, Adapter):
            raise InvalidArgument(f"add_active_adapter takes a LoraAdapter, but got {type(adapter).__name__}.")
        self._adapters = (*self._adapters, adapter)

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Keep one of onnxruntime's settings. All of them are tuning hints."""
        _check_strings(key, value)
        self._entries = {**self._entries, key: value}

    def get_run_config_entry(self, key: str) -> str:
        """The value that was added under that key."""
        return _looked_up(self._entries, key)


def file_key(location: str) -> str:
    """The one spelling of the name of an external data file."""
    if not isinstance(location, str):
        raise Misuse(f"A file's name must be a string, but is {location!r}.")
    return posixpath.normpath(location.replace("\\", "/"))


def _contents(name: str, buffer: Any, length: int) -> bytes:
    try:
        data = buffer if isinstance(buffer, bytes) else memoryview(buffer).tobytes()
    except (TypeError, ValueError):
        raise Misuse(f"The contents of {name!r} must be bytes or a buffer, but got {type(buffer).__name__}.") from None
    if not isinstance(length, Integral) or not 0 <= length <= len(data):
        raise Misuse(f"The buffer of {name!r} has {len(data)} bytes, so its length cannot be {length!r}.")
    return data[:length]


def _restore(options: object, state: Any, **later_fields: Any) -> None:
    """Set the fields that a pickle holds. One from an earlier release lacks the `later_fields`."""
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    for name, value in (later_fields | (attributes or {}) | (slots or {})).items():
        setattr(options, name, value)


def _check_strings(key: object, value: object) -> None:
    if not (isinstance(key, str) and isinstance(value, str)):
        raise InvalidArgument(f"A config entry is two strings, but got {key!r} and {value!r}.")


def _looked_up(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise Misuse(f"The options have no config entry {key!r}. Add it first.")
    return entries[key]
