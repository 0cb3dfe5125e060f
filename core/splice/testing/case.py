"""A small model with its feeds, and its folder in the layout of ONNX's own test data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from splice.errors import InvalidArgument
from splice.system.files import atomic_folder
from splice.testing.judge import Tolerance

Feeds = dict[str, Any]
GRAPHS = "(graphs)"


@dataclass(frozen=True)
class Case:
    """A serialised model, one or more sets of feeds, and how the results are judged."""

    name: str
    operator: str
    """Its row in the report: the operator of its only node, or GRAPHS."""
    model: bytes
    feeds: Sequence[Feeds]
    expected: Sequence[Sequence[Any]] | None = None
    """The outputs for each set of feeds. If None, they are what the reference gives."""
    tolerance: Tolerance = field(default_factory=Tolerance)
    disputed: bool = False
    """Whether the reference's answer counts as well as the expected one."""
    threads: bool = False
    """Whether it is also run from several threads at once."""


def plain(datum: Any) -> Any:
    """A value of one of onnx's own cases as a session takes it: an array, a list of values, or None."""
    if isinstance(datum, list):
        return list(map(plain, datum))
    if isinstance(datum, onnx.TensorProto):
        return numpy_helper.to_array(datum)
    return None if datum is None else np.asarray(datum)


def save_case(case: Case, expected: Sequence[Sequence[Any]], folder: Path) -> None:
    graph = onnx.ModelProto.FromString(case.model).graph
    with atomic_folder(folder) as root:
        (root / "model.onnx").write_bytes(case.model)
        for i, feeds in enumerate(case.feeds):
            data = root / f"test_data_set_{i}"
            data.mkdir()
            sides = {
                "input": [(info, feeds[info.name]) for info in graph.input if info.name in feeds],
                "output": list(zip(graph.output, expected[i], strict=True)) if expected else [],
            }
            for side, values in sides.items():
                for j, (info, value) in enumerate(values):
                    (data / f"{side}_{j}.pb").write_bytes(_proto(value, info).SerializeToString())


def _proto(value: Any, info: onnx.ValueInfoProto) -> Any:
    if info.type.HasField("optional_type"):
        return numpy_helper.from_optional(value, info.name)
    if isinstance(value, list):
        return numpy_helper.from_list(value, info.name)
    return numpy_helper.from_array(value, info.name)


def load_cases(folder: Path) -> list[Case]:
    """One case for each folder at or under `folder` that holds a model.onnx."""
    if not (paths := sorted(folder.glob("**/model.onnx"))):
        raise InvalidArgument(f"{folder} holds no case. A case is a folder with model.onnx and test_data_set_0.")
    try:
        return list(map(_load, paths))
    except (OSError, DecodeError, ValueError, TypeError, IndexError, KeyError) as error:
        raise InvalidArgument(f"A case in {folder} cannot be read: {error}. Save it again.") from None


def _load(path: Path) -> Case:
    model = onnx.load(path)
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [info for info in model.graph.input if info.name not in weights]
    feeds, expected = [], []
    for data in sorted(path.parent.glob("test_data_set_*")):
        feeds.append({info.name: _value(data / f"input_{i}.pb", info.type) for i, info in enumerate(inputs)})
        if (data / "output_0.pb").exists():
            expected.append([_value(data / f"output_{i}.pb", info.type) for i, info in enumerate(model.graph.output)])
    if not feeds or len(expected) not in (0, len(feeds)):
        raise ValueError(f"{path.parent} has no test_data_set_0, or outputs for only some of its sets")
    return Case(path.parent.name, operator_of(model), model.SerializeToString(), feeds, expected or None)


def _value(path: Path, kind: onnx.TypeProto) -> Any:
    data = path.read_bytes()
    if kind.HasField("optional_type"):
        return numpy_helper.to_optional(onnx.OptionalProto.FromString(data))
    if kind.HasField("sequence_type"):
        return numpy_helper.to_list(onnx.SequenceProto.FromString(data))
    return numpy_helper.to_array(onnx.TensorProto.FromString(data))


def operator_of(model: onnx.ModelProto) -> str:
    names = [node.op_type for node in model.graph.node if node.op_type != "Constant"]
    return names[0] if len(names) == 1 else GRAPHS
