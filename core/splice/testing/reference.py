"""The right answers: the numpy provider's, on the graph as it is written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from splice.model.files import ModelArgument
from splice.options import GraphOptimizationLevel, SessionOptions
from splice.plugins.config import built_in
from splice.session import InferenceSession


def reference_session(model: ModelArgument) -> InferenceSession:
    options = SessionOptions(
        graph_optimization_level=GraphOptimizationLevel.ORT_DISABLE_ALL,
        log_severity_level=4,
        plugins_file=built_in().path,
    )
    return InferenceSession(model, options, [built_in().fallback])


def reference(model: bytes, runs: Sequence[Mapping[str, Any]]) -> list[list[Any]]:
    session = reference_session(model)
    return [session.run(None, feeds) for feeds in runs]
