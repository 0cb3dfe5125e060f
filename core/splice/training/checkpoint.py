"""The checkpoint: one zip file, without pickle. docs/training.md describes its entries."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from splice.errors import InvalidArgument, InvalidCheckpoint, NoSuchFile
from splice.model.source import Source
from splice.runtime.mapped import reading
from splice.system.files import atomic_write
from splice.training.settings import Settings

FORMAT, VERSION = "splice-checkpoint", 1
_HOW = "One is written by export(path, model_type='train'); a model is opened by TrainingSession(path)."


@dataclass(frozen=True)
class Checkpoint:
    """All that a training session needs to go on."""

    settings: Settings
    source: Source
    """The model, with only the frozen weights."""
    state: Mapping[str, Mapping[str, NDArray[Any]]]
    """For each weight or statistic that changes: its `value`, and the optimiser's tensors."""
    types: Mapping[str, str]
    """The type that each of those has in the model."""


def write(checkpoint: Checkpoint, path: Path) -> None:
    index = {
        "format": FORMAT,
        "version": VERSION,
        "settings": asdict(checkpoint.settings),
        "frozen": list(checkpoint.source.weights),
        "state": [
            {"name": n, "type": checkpoint.types[n], "tensors": list(each)} for n, each in checkpoint.state.items()
        ],
    }
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("checkpoint.json", json.dumps(index, indent=1))
        archive.writestr("graph.onnx", checkpoint.source.skeleton.SerializeToString())
        for i, array in enumerate(checkpoint.source.weights.values()):
            with reading(array):
                archive.writestr(f"frozen/{i}.pb", onnx.numpy_helper.from_array(array).SerializeToString())
        for i, tensors in enumerate(checkpoint.state.values()):
            for key, array in tensors.items():
                with archive.open(f"state/{i}/{key}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, array, allow_pickle=False)


def read(path: Path) -> Checkpoint:
    try:
        with zipfile.ZipFile(path) as archive:
            if "checkpoint.json" not in archive.namelist():
                raise InvalidCheckpoint(f"{path} is a zip file, but not a Splice checkpoint. {_HOW}")
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
                raise ValueError("it is compressed, so its size in memory has no bound")
            return _read(archive, path)
    except FileNotFoundError:
        raise NoSuchFile(f"The checkpoint {path} does not exist. Check the path.") from None
    except (IsADirectoryError, PermissionError) as error:
        raise InvalidArgument(f"The checkpoint {path} cannot be read: {error.strerror}.") from None
    except InvalidCheckpoint:
        raise
    except Exception as error:  # zipfile, json, protobuf and numpy each have several ways to object.
        raise damaged(path, error) from None


def damaged(path: Path, error: Exception) -> InvalidCheckpoint:
    """The error for a file that fails to load as a checkpoint."""
    return InvalidCheckpoint(f"{path} is not a checkpoint, or is damaged ({error}). {_HOW}")


def _read(archive: zipfile.ZipFile, path: Path) -> Checkpoint:
    index = json.loads(archive.read("checkpoint.json"))
    if index["format"] != FORMAT or index["version"] != VERSION:
        raise InvalidCheckpoint(f"{path} has version {index['version']}, and this Splice reads {VERSION}. Upgrade it.")
    frozen = {}
    for i, name in enumerate(index["frozen"]):
        tensor = onnx.TensorProto.FromString(archive.read(f"frozen/{i}.pb"))
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError(f"{name!r} points to another file")
        frozen[name] = onnx.numpy_helper.to_array(tensor)

    def array(name: str) -> NDArray[Any]:
        with archive.open(name) as entry:
            found = np.lib.format.read_array(entry, allow_pickle=False)
            entry.read()  # The checksum is compared at the end.
        return np.asarray(found, order="C")

    state = {
        each["name"]: {key: array(f"state/{i}/{key}.npy") for key in each["tensors"]}
        for i, each in enumerate(index["state"])
    }
    source = Source(onnx.ModelProto.FromString(archive.read("graph.onnx")), frozen)
    return Checkpoint(Settings(**index["settings"]), source, state, {e["name"]: e["type"] for e in index["state"]})
