"""Feeds from the files named on the command line."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from splice.cli.text import Table, read_table
from splice.errors import InvalidArgument, NoSuchFile
from splice.runtime.ports import Port, no_such_input
from splice.system.wording import listed

Content = NDArray[Any] | Table


def read_feeds(arguments: Sequence[str], ports: Mapping[str, Port]) -> dict[str, NDArray[Any]]:
    """The feeds that the arguments of --input give.

    A tensor goes to the input named on the command line, else to the one that its file names, else to the next.
    """
    named: dict[str, Content] = {}
    unnamed: list[tuple[Path, Content]] = []
    for argument in arguments:
        name, path = _split(argument, ports)
        contents = _read(path)
        if name and len(contents) != 1 and name not in contents:
            raise InvalidArgument(f"{path} has no array {name!r}, only {listed(contents)}. Save it under that name.")
        if name:
            contents = {name: contents[name] if name in contents else next(iter(contents.values()))}
        for key, content in contents.items():
            if key in named:
                raise InvalidArgument(f"Input {key!r} is given twice. Give it once.")
            if key in ports:
                named[key] = content
            elif len(contents) == 1:
                unnamed.append((path, content))
            else:
                raise InvalidArgument(f"{path}: {no_such_input(key, ports)}")
    free = [name for name in ports if name not in named]
    if len(unnamed) > len(free):
        raise InvalidArgument(f"No input is left for {unnamed[len(free)][0]}. The model's inputs are {listed(ports)}.")
    if missing := free[len(unnamed) :]:
        raise InvalidArgument(f"There is no file for {listed(missing)}. Add --input {missing[0]}=FILE.")
    named.update(zip(free, (content for _, content in unnamed), strict=True))
    return {name: each.for_input(ports[name]) if isinstance(each, Table) else each for name, each in named.items()}


def _split(argument: str, ports: Mapping[str, Port]) -> tuple[str, Path]:
    """An argument's input name, or the empty string, and its path. Both may hold an equals sign."""
    for name in sorted(ports, key=len, reverse=True):
        if argument.startswith(f"{name}="):
            return name, Path(argument[len(name) + 1 :])
    name, equals, rest = argument.partition("=")
    if equals and not Path(argument).exists() and Path(rest).exists():
        raise no_such_input(name, ports)
    return "", Path(argument)


def _read(path: Path) -> Mapping[str, Content]:
    """A file's tensors, by the names that it gives them."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise NoSuchFile(f"The input file {path} does not exist. Check the path.") from None
    except OSError as error:
        raise InvalidArgument(f"The input file {path} cannot be read: {error.strerror}.") from None
    if path.suffix.lower() == ".pb":
        return _read_tensor_proto(path, data)
    if data.startswith((b"\x93NUMPY", b"PK")) or path.suffix.lower() in (".npy", ".npz"):
        return _read_numpy(path, data)
    table = read_table(path, data)
    return {table.title: table}


def _read_numpy(path: Path, data: bytes) -> Mapping[str, Content]:
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        if arrays and all(isinstance(array, np.ndarray) for array in arrays.values()):
            return arrays
    except Exception:  # zipfile, zlib, tokenize and numpy each have several ways to object.
        pass
    raise InvalidArgument(
        f"{path} is not a whole .npy or .npz file of plain arrays (pickled objects are never loaded). "
        f"Write it with np.save or np.savez."
    )


def _read_tensor_proto(path: Path, data: bytes) -> Mapping[str, Content]:
    try:
        tensor = onnx.TensorProto.FromString(data)
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return {tensor.name: onnx.numpy_helper.to_array(tensor)}
    except (DecodeError, ValueError, TypeError, KeyError):
        pass
    raise InvalidArgument(f"{path} is not an ONNX TensorProto that holds its own data. Write it with onnx.save_tensor.")
