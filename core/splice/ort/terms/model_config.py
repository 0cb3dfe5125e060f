"""The session options that a model may carry in its metadata. They count only if the user asks for them."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from splice.errors import InvalidModel

_KEY = "ort_config"
_SWITCH = "ORT_LOAD_CONFIG_FROM_MODEL"
_OPTIONS = (
    "intra_op_num_threads",
    "inter_op_num_threads",
    "execution_mode",
    "graph_optimization_level",
    "enable_profiling",
)


def wants_model_config(keywords: Mapping[str, Any]) -> bool:
    """Whether the session's keywords, or else the environment, ask for the model's options."""
    return str(keywords.get("read_config_from_model", os.environ.get(_SWITCH))) in ("1", "True")


def apply_model_config(options: Any, metadata: Mapping[str, str]) -> None:
    """Set the options that the model's metadata gives."""
    try:
        given = json.loads(metadata.get(_KEY, "{}")).get("session_options", {})
        for name in _OPTIONS:
            if name in given:
                setattr(options, name, type(getattr(type(options)(), name))(int(given[name])))
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise InvalidModel(
            f"The options in the model's metadata {_KEY!r} cannot be read: {error}. "
            f"Correct them, or pass read_config_from_model=0."
        ) from None
