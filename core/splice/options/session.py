"""What a user can set on a session and on a run."""

from __future__ import annotations

import enum
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice.contract import ProviderSpec
from splice.errors import InvalidArgument, NotOffered
from splice.ort.terms.entries import NO_ORT_FORMAT, SAVED_DATA_MIN_BYTES, check_entry
from splice.ort.terms.missing import naming_what_it_lacks
from splice.system.defaults import defaults

Request = tuple[str | ProviderSpec, dict[str, Any]]


class GraphOptimizationLevel(enum.IntEnum):
    """How far a graph may be rewritten. Each level includes those before it."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1  # Constant folding.
    ORT_ENABLE_EXTENDED = 2  # Fusion.
    ORT_ENABLE_LAYOUT = 3  # As EXTENDED: layouts are chosen at every level.
    ORT_ENABLE_ALL = 99  # Winograd convolution.


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _NoEntry(InvalidArgument, RuntimeError):
    """onnxruntime raises a RuntimeError."""


def _private() -> Any:
    """A dict that is replaced and never changed, so that copies of the options can share it."""
    return field(default_factory=dict, init=False, repr=False)


@naming_what_it_lacks
@dataclass(slots=True, kw_only=True)
class SessionOptions:
    """Settings for `InferenceSession`. A session copies them, so later changes do not reach it."""

    intra_op_num_threads: int = 0
    """Threads for one run, the caller's included. 0: one per core that this process may use."""
    bind_threads: bool = False
    """Pin each worker thread to a core. The calling thread is left alone."""
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    log_severity_level: int = field(default_factory=lambda: defaults.severity)
    """The least severe message sent to the `splice` logger: 0 debug, 1 info, 2 warning, 3 error, 4 fatal."""
    enable_cpu_mem_arena: bool = True
    """Keep working memory between runs."""
    memory_limit: int | None = None
    """The most bytes of host memory that one run's tensors may take. None or 0: what the process can have."""
    allow_fallback: bool = True
    """Run on numpy whatever the chosen providers decline."""
    plugins_file: str | os.PathLike[str] | None = None
    """A plugins.toml. None: the one that SPLICE_PLUGINS names, if any."""
    partitioner: object = None
    """A plugin with `splice_partition`: an entry point's name, a module's path, or the plugin itself."""
    enable_profiling: bool = False
    """Time every kernel until `end_profiling`, which writes a trace."""
    profile_file_prefix: str | os.PathLike[str] = "onnxruntime_profile_"
    optimized_model_filepath: str | os.PathLike[str] = ""
    """Save the model there, with its constants folded and without dead nodes."""

    # onnxruntime's tuning hints. They are kept, and have no effect.
    inter_op_num_threads: int = field(default=0, repr=False)
    execution_mode: ExecutionMode = field(default=ExecutionMode.ORT_SEQUENTIAL, repr=False)
    execution_order: ExecutionOrder = field(default=ExecutionOrder.DEFAULT, repr=False)
    enable_mem_pattern: bool = field(default=True, repr=False)
    enable_mem_reuse: bool = field(default=True, repr=False)
    use_deterministic_compute: bool = field(default=False, repr=False)
    use_per_session_threads: bool = field(default=True, repr=False)
    log_verbosity_level: int = field(default=0, repr=False)
    logid: str = field(default="", repr=False)

    _providers: list[Request] = field(default_factory=list, init=False, repr=False)
    _entries: Mapping[str, str] = _private()
    _sizes: Mapping[str, int] = _private()
    _denoted_sizes: Mapping[str, int] = _private()
    _weights: Mapping[str, NDArray[Any]] = _private()

    def append_provider(self, provider: str | ProviderSpec, /, **options: Any) -> None:
        """Use a provider, after those appended before it. `options` are the provider's own."""
        self._providers = [*self._providers, (provider, options)]

    def add_provider(self, provider_name: str, provider_options: Mapping[str, Any]) -> None:
        """`append_provider`, as onnxruntime spells it."""
        self.append_provider(provider_name, **provider_options)

    def has_providers(self) -> bool:
        return bool(self._providers)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """One of onnxruntime's settings. It is honoured, refused, or ignored if it is a tuning hint."""
        check_entry(*_entry(key, value))
        self._entries = {**self._entries, key: value}

    def get_session_config_entry(self, key: str) -> str:
        return _looked_up(self._entries, key)

    def add_free_dimension_override_by_name(self, dim_name: str, dim_value: int) -> None:
        """Fix every dimension of that name."""
        self._sizes = {**self._sizes, dim_name: _size(dim_name, dim_value)}

    def add_free_dimension_override_by_denotation(self, dim_denotation: str, dim_value: int) -> None:
        """Fix every open dimension with that denotation, such as DATA_BATCH."""
        self._denoted_sizes = {**self._denoted_sizes, dim_denotation.upper(): _size(dim_denotation, dim_value)}

    def add_initializer(self, name: str, ort_value: Any) -> None:
        """Use a copy of this tensor in place of the model's initializer, whose data is then not read."""
        (array := np.array(ort_value, order="C")).flags.writeable = False
        self._weights = {**self._weights, name: array}

    def add_external_initializers(self, names: Sequence[str], ort_values: Sequence[Any]) -> None:
        if len(names) != len(ort_values):
            raise InvalidArgument(f"There are {len(names)} names for {len(ort_values)} values. Give one for each.")
        for name, value in zip(names, ort_values, strict=True):
            self.add_initializer(name, value)

    def __hash__(self) -> int:
        return 0  # Programs cache sessions by their options. Any field may change, so none can count.


@naming_what_it_lacks
@dataclass(slots=True, kw_only=True, eq=False)
class RunOptions:
    """Settings for one or more runs."""

    terminate: bool = False
    """Set it from any thread: the runs that were given these options raise `Terminated` before their next step."""

    # As in onnxruntime, and without effect.
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _entries: Mapping[str, str] = _private()

    def add_run_config_entry(self, key: str, value: str) -> None:
        """All of onnxruntime's are tuning hints, so it is only kept."""
        self._entries = dict([*self._entries.items(), _entry(key, value)])

    def get_run_config_entry(self, key: str) -> str:
        return _looked_up(self._entries, key)


def _entry(key: object, value: object) -> tuple[str, str]:
    if not (isinstance(key, str) and isinstance(value, str)):
        raise InvalidArgument(f"A config entry is two strings, but got {key!r} and {value!r}.")
    return key, value


def _looked_up(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise _NoEntry(f"The options have no config entry {key!r}. Add it first.")
    return entries[key]


def _size(name: str, size: object) -> int:
    if not isinstance(size, Integral) or not 0 <= int(size) < 2**63:
        raise InvalidArgument(f"The size of {name!r} must be a whole number from 0, but got {size!r}.")
    return int(size)


def check_options(options: SessionOptions) -> None:
    if not isinstance(options, SessionOptions):
        raise InvalidArgument(f"sess_options must be a splice.SessionOptions, but got {type(options).__name__}.")
    threads, severity = options.intra_op_num_threads, options.log_severity_level
    if not isinstance(threads, Integral) or not -1 <= threads <= 1024:  # onnxruntime takes -1 for 0.
        raise InvalidArgument(f"intra_op_num_threads must be from 1 to 1024, or 0 for all cores, but got {threads!r}.")
    if (limit := options.memory_limit) is not None and (not isinstance(limit, Real) or not 0 <= float(limit) < 2**63):
        raise InvalidArgument(f"memory_limit must be a number of bytes, or None, but got {limit!r}.")
    if not isinstance(options.plugins_file, str | os.PathLike | None):
        raise InvalidArgument(f"plugins_file must be a path, but got {options.plugins_file!r}.")
    for name in ("profile_file_prefix", "optimized_model_filepath"):
        if not isinstance(getattr(options, name) or "", str | os.PathLike):
            raise InvalidArgument(f"{name} must be a path, but got {getattr(options, name)!r}.")
    if str(options.optimized_model_filepath).lower().endswith(".ort"):
        raise NotOffered(f"optimized_model_filepath is {options.optimized_model_filepath}. {NO_ORT_FORMAT}")
    if not (least := options._entries.get(SAVED_DATA_MIN_BYTES, "0")).isdecimal():
        raise InvalidArgument(f"{SAVED_DATA_MIN_BYTES} must be a whole number, but is {least!r}.")
    if severity not in range(-1, 5):  # -1 is onnxruntime's "default".
        raise InvalidArgument(f"log_severity_level must be from 0 (debug) to 4 (fatal), but got {severity!r}.")
    if options.graph_optimization_level not in list(GraphOptimizationLevel):
        raise InvalidArgument(
            f"graph_optimization_level must be a splice.GraphOptimizationLevel, "
            f"but got {options.graph_optimization_level!r}."
        )
