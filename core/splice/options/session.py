"""What a user can set on a session."""

from __future__ import annotations

import enum
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice.contract import ProviderSpec
from splice.errors import InvalidArgument
from splice.options.requests import Request
from splice.options.restriction import read_restriction
from splice.ort.terms.missing import naming_what_it_lacks
from splice.ort.terms.options import SessionOptionsExtras
from splice.system.defaults import defaults


class GraphOptimizationLevel(enum.IntEnum):
    """How far a graph may be rewritten. Each level includes those before it."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1  # Constant folding.
    ORT_ENABLE_EXTENDED = 2  # Fusion.
    ORT_ENABLE_LAYOUT = 3  # As EXTENDED: layouts are chosen at every level.
    ORT_ENABLE_ALL = 99  # Winograd convolution.


def _private() -> Any:
    """A dict that is replaced and never changed, so that copies of the options can share it."""
    return field(default_factory=dict, init=False, repr=False)


@naming_what_it_lacks
@dataclass(slots=True, kw_only=True)
class SessionOptions(SessionOptionsExtras):
    """Settings for `InferenceSession`. A session copies them, so later changes do not reach it."""

    intra_op_num_threads: int = 0
    """Threads for one run, the caller's included. 0: one per core that this process may use."""
    bind_threads: bool = False
    """Pin each worker thread to a core. The calling thread is left alone."""
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    """How far the graph may be rewritten."""
    log_severity_level: int = field(default_factory=lambda: defaults.severity)
    """The least severe message sent to the `splice` logger: 0 debug, 1 info, 2 warning, 3 error, 4 fatal."""
    enable_cpu_mem_arena: bool = True
    """Keep working memory between runs."""
    memory_limit: int | None = None
    """The most bytes of host memory that one run's tensors may take. None or 0: what the process can have."""
    allow_fallback: bool = True
    """Run on the fallback, which is numpy by default, whatever the chosen providers decline."""
    plugins_file: str | os.PathLike[str] | None = None
    """A plugins.toml. None: the one that SPLICE_PLUGINS names, if any."""
    partitioner: object = None
    """A plugin with `splice_partition`: an entry point's name, a module's path, or the plugin itself."""
    placement: str = "ordered"
    """Either "ordered", by the providers' priority, or "measured": the first run times them and keeps the fastest."""
    rewriters: Sequence[object] = ()
    """Plugins with `splice_rewrite`, each given as `partitioner` is. They go before those of the providers."""
    cache_dir: str | os.PathLike[str] | None = None
    """Where plans are stored, even for bytes. "": nowhere. None: in SPLICE_CACHE_DIR, or else the user's cache."""
    enable_profiling: bool = False
    """Time every kernel until `end_profiling`, which writes a trace."""
    profile_file_prefix: str | os.PathLike[str] = "onnxruntime_profile_"
    """The start of the trace's file name."""
    optimized_model_filepath: str | os.PathLike[str] = ""
    """Save the model there, with its constants folded and without dead nodes."""

    _providers: list[Request] = field(default_factory=list, init=False, repr=False)
    _restrictions: Mapping[str, Mapping[str, Any]] = _private()
    _sizes: Mapping[str, int] = _private()
    _denoted_sizes: Mapping[str, int] = _private()
    _weights: Mapping[str, NDArray[Any]] = _private()

    def append_provider(self, provider: str | ProviderSpec, /, **options: Any) -> None:
        """Use a provider, after those appended before it. `options` are the provider's own."""
        self._providers = [*self._providers, (provider, options)]

    def restrict_provider(
        self,
        name: str | ProviderSpec,
        *,
        nodes: Iterable[str] | None = None,
        exclude_nodes: Iterable[str] | None = None,
        exclude_ops: Iterable[str] | None = None,
        min_nodes: int | None = None,
    ) -> None:
        """Keep nodes from a provider. What is given replaces that of an earlier call, and of the plugins file.

        name: a provider's, or NAME@DEVICE for one of its devices.
        nodes: the only nodes that it may get. A name also stands for those under NAME/, and may hold * and ?.
        exclude_nodes: nodes that it may not get, named in the same way.
        exclude_ops: operators that it may not get, such as "Softmax" or "com.microsoft.Gelu".
        min_nodes: a partition with fewer nodes goes to the next provider.
        """
        name = name.name if isinstance(name, ProviderSpec) else name
        if not isinstance(name, str):
            raise InvalidArgument(f"restrict_provider takes a provider's name, but got {name!r}.")
        settings = {"nodes": nodes, "exclude_nodes": exclude_nodes, "exclude_ops": exclude_ops, "min_nodes": min_nodes}
        given = read_restriction(settings)
        self._restrictions = {**self._restrictions, name: {**self._restrictions.get(name, {}), **given}}

    def has_providers(self) -> bool:
        """Whether a provider was appended."""
        return bool(self._providers)

    def add_free_dimension_override_by_name(self, dim_name: str, dim_value: int) -> None:
        """Fix every dimension of that name."""
        self._sizes = {**self._sizes, dim_name: _size(dim_name, dim_value)}

    def add_free_dimension_override_by_denotation(self, dim_denotation: str, dim_value: int) -> None:
        """Fix every open dimension with that denotation, such as DATA_BATCH."""
        self._denoted_sizes = {**self._denoted_sizes, dim_denotation.upper(): _size(dim_denotation, dim_value)}

    def add_initializer(self, name: str, ort_value: Any) -> None:
        """Use a copy of this tensor in place of the model's initializer, whose data is then not read."""
        array = np.array(ort_value, order="C")
        array.flags.writeable = False
        self._weights = {**self._weights, name: array}

    def add_external_initializers(self, names: Sequence[str], ort_values: Sequence[Any]) -> None:
        """`add_initializer` for each name and value."""
        if len(names) != len(ort_values):
            raise InvalidArgument(f"There are {len(names)} names for {len(ort_values)} values. Give one for each.")
        for name, value in zip(names, ort_values, strict=True):
            self.add_initializer(name, value)

    def __hash__(self) -> int:
        return 0  # Programs cache sessions by their options. Any field may change, so none can count.


def _size(name: str, size: object) -> int:
    if not isinstance(size, Integral) or not 0 <= int(size) < 2**63:
        raise InvalidArgument(f"The size of {name!r} must be a whole number from 0, but got {size!r}.")
    return int(size)
