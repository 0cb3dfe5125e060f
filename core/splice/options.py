"""What a user can set on a session."""

from __future__ import annotations

import enum
import os
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from splice.contract import ProviderSpec
from splice.errors import InvalidArgument

Request = tuple[str | ProviderSpec, dict[str, Any]]


class GraphOptimizationLevel(enum.IntEnum):
    """How far a graph may be rewritten. Each level includes those before it."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1  # Constant folding.
    ORT_ENABLE_EXTENDED = 2  # Fusion.
    ORT_ENABLE_LAYOUT = 3  # As EXTENDED: layouts are chosen at every level.
    ORT_ENABLE_ALL = 99  # Winograd convolution.


@dataclass(slots=True, kw_only=True)
class SessionOptions:
    """Settings for `InferenceSession`. A session copies them, so later changes do not reach it."""

    intra_op_num_threads: int = 0
    """Threads for one run, the caller's included. 0: one per core that this process may use."""
    bind_threads: bool = False
    """Pin each worker thread to a core. The calling thread is left alone."""
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    log_severity_level: int = 2
    """The least severe message sent to the `splice` logger: 0 debug, 1 info, 2 warning, 3 error, 4 fatal."""
    enable_cpu_mem_arena: bool = True
    """Keep working memory between runs."""
    allow_fallback: bool = True
    """Run on numpy whatever the chosen providers decline."""
    plugins_file: str | os.PathLike[str] | None = None
    """A plugins.toml. None: the one that SPLICE_PLUGINS names, if any."""
    partitioner: object = None
    """A plugin with `splice_partition`: an entry point's name, a module's path, or the plugin itself."""
    _providers: list[Request] = field(default_factory=list, init=False, repr=False)

    def append_provider(self, provider: str | ProviderSpec, /, **options: Any) -> None:
        """Use a provider, after those appended before it. `options` are the provider's own."""
        self._providers = [*self._providers, (provider, options)]


def check_options(options: SessionOptions) -> None:
    if not isinstance(options, SessionOptions):
        raise InvalidArgument(f"sess_options must be a splice.SessionOptions, but got {type(options).__name__}.")
    threads, severity = options.intra_op_num_threads, options.log_severity_level
    if not isinstance(threads, Integral) or not 0 <= threads <= 1024:
        raise InvalidArgument(f"intra_op_num_threads must be from 1 to 1024, or 0 for all cores, but got {threads!r}.")
    if not isinstance(options.plugins_file, str | os.PathLike | None):
        raise InvalidArgument(f"plugins_file must be a path, but got {options.plugins_file!r}.")
    if severity not in range(-1, 5):  # -1 is onnxruntime's "default".
        raise InvalidArgument(f"log_severity_level must be from 0 (debug) to 4 (fatal), but got {severity!r}.")
    if options.graph_optimization_level not in list(GraphOptimizationLevel):
        raise InvalidArgument(
            f"graph_optimization_level must be a splice.GraphOptimizationLevel, "
            f"but got {options.graph_optimization_level!r}."
        )
