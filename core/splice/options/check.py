"""Check the options once, when a session takes them. Until then their fields may be set to anything."""

from __future__ import annotations

import os
from numbers import Integral, Real

from splice.errors import InvalidArgument
from splice.options.session import GraphOptimizationLevel, SessionOptions
from splice.ort.terms.entries import check_saving


def check_options(options: SessionOptions) -> None:
    if not isinstance(options, SessionOptions):
        raise InvalidArgument(f"sess_options must be a splice.SessionOptions, but got {type(options).__name__}.")
    threads, severity = options.intra_op_num_threads, options.log_severity_level
    if not isinstance(threads, Integral) or not -1 <= threads <= 1024:  # onnxruntime takes -1 for 0.
        raise InvalidArgument(f"intra_op_num_threads must be from 1 to 1024, or 0 for all cores, but got {threads!r}.")
    if (limit := options.memory_limit) is not None and (not isinstance(limit, Real) or not 0 <= float(limit) < 2**63):
        raise InvalidArgument(f"memory_limit must be a number of bytes, or None, but got {limit!r}.")
    for name in ("plugins_file", "cache_dir"):
        if not isinstance(path := getattr(options, name), str | os.PathLike | None) or "\0" in str(path):
            raise InvalidArgument(f"{name} must be a path, but got {path!r}.")
    for name in ("profile_file_prefix", "optimized_model_filepath"):
        if not isinstance(getattr(options, name) or "", str | os.PathLike):
            raise InvalidArgument(f"{name} must be a path, but got {getattr(options, name)!r}.")
    if options.placement not in ("ordered", "measured"):
        raise InvalidArgument(f"placement must be 'ordered' or 'measured', but got {options.placement!r}.")
    if not isinstance(options.rewriters, list | tuple):
        raise InvalidArgument(f"rewriters must be a list of plugins, but got {options.rewriters!r}.")
    check_saving(options.optimized_model_filepath, options._entries)
    if severity not in range(-1, 5):  # -1 is onnxruntime's "default".
        raise InvalidArgument(f"log_severity_level must be from 0 (debug) to 4 (fatal), but got {severity!r}.")
    if options.graph_optimization_level not in list(GraphOptimizationLevel):
        raise InvalidArgument(
            f"graph_optimization_level must be a splice.GraphOptimizationLevel, "
            f"but got {options.graph_optimization_level!r}."
        )
