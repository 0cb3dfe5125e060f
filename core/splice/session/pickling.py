"""A session as plain values. The process that unpickles it compiles anew, for its own CPU."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import onnx

from splice.errors import InvalidArgument
from splice.model.source import Source
from splice.options import Request, SessionOptions
from splice.runtime.mapped import check_files

VERSION = 1

Session = TypeVar("Session")


@dataclass(frozen=True)
class Saved:
    """All from which a session can be made again."""

    source: Source
    options: SessionOptions
    requests: list[Request]
    shapes: Mapping[str, Any] = field(default_factory=dict)
    """The shapes of the inputs that were resized."""
    added: Mapping[str, Any] = field(default_factory=lambda: {"_model_path": None})
    """The attributes that are kept as they are: the model's path, and any that a program has set."""


def packed(saved: Saved) -> dict[str, Any]:
    """The state that a pickle holds."""
    check_files(saved.source.weights.values())
    options = {each.name: getattr(saved.options, each.name) for each in dataclasses.fields(saved.options)}
    del options["_files"]  # What the model needs of them is among the weights.
    return {
        "version": VERSION,
        "graph": saved.source.skeleton.SerializeToString(),
        "weights": dict(saved.source.weights),
        "options": options,
        "providers": saved.requests,
        "shapes": dict(saved.shapes),
        "added": dict(saved.added),
    }


def unpacked(state: Mapping[str, Any]) -> Saved:
    if state["version"] != VERSION:
        raise InvalidArgument(f"The session was pickled as version {state['version']}. Upgrade Splice.")
    for array in state["weights"].values():
        array.flags.writeable = False
    options = SessionOptions()
    for name, value in state["options"].items():
        setattr(options, name, value)
    source = Source(onnx.ModelProto.FromString(state["graph"]), state["weights"])
    return Saved(source, options, state["providers"], state["shapes"], state["added"])


def restored(kind: type[Session], state: Mapping[str, Any], plugins_file: os.PathLike[str]) -> Session:
    """The session that `state` describes, on a machine where its plugins file lies elsewhere."""
    session: Any = kind.__new__(kind)
    session.__setstate__({**state, "options": {**state["options"], "plugins_file": plugins_file}})
    return session
