"""A session as plain values. The process that unpickles it compiles anew, for its own CPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import onnx

from splice.errors import InvalidArgument
from splice.model.load import Source
from splice.options import Request, SessionOptions
from splice.runtime.feeds import Port, declared_port, resized_port
from splice.runtime.mapped import check_files

VERSION = 1


def packed(
    source: Source, options: SessionOptions, requests: list[Request], shapes: Mapping[str, Port]
) -> dict[str, Any]:
    check_files(source.weights.values())
    return {
        "version": VERSION,
        "graph": source.skeleton.SerializeToString(),
        "weights": dict(source.weights),
        "options": {field.name: getattr(options, field.name) for field in dataclasses.fields(options)},
        "providers": requests,
        "shapes": {name: port.shape for name, port in shapes.items()},
    }


def unpacked(state: Mapping[str, Any]) -> tuple[Source, SessionOptions, list[Request], dict[str, Port]]:
    if state["version"] != VERSION:
        raise InvalidArgument(f"The session was pickled as version {state['version']}. Upgrade Splice.")
    for array in state["weights"].values():
        array.flags.writeable = False
    source, options = Source(onnx.ModelProto.FromString(state["graph"]), state["weights"]), SessionOptions()
    for name, value in state["options"].items():
        setattr(options, name, value)
    ports = {info.name: declared_port(info) for info in source.skeleton.graph.input}
    return source, options, state["providers"], {n: resized_port(ports[n], s) for n, s in state["shapes"].items()}
