"""Feeds from the files named on the command line."""

from __future__ import annotations

import io
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from splice.cli.columns import Columns, find_columns
from splice.cli.text import Table, read_table
from splice.errors import InvalidArgument, NoSuchFile
from splice.runtime.ports import Port, no_such_input
from splice.system.wording import listed

Content = NDArray[Any] | Table


@dataclass(frozen=True)
class _File:
    """One argument of --input."""

    name: str
    """The input that the argument names, or the empty string."""
    path: Path
    data: bytes
    columns: Columns | None
    """The file as columns, if its header names inputs."""


def read_feeds(arguments: Sequence[str], ports: Mapping[str, Port]) -> dict[str, NDArray[Any]]:
    """The feeds that the arguments of --input give.

    A tensor goes to the input named on the command line, else to the one that its file names, else to the next.
    Only if whole files do not make the feeds is text taken apart into the columns that its header names.
    """
    given = [_split(argument, ports) for argument in arguments]
    others = {name: port for name, port in ports.items() if name not in dict(given)}
    files = [_open(name, path, {name: ports[name]} if name else others) for name, path in given]
    try:
        contents = _assign(files, ports, _whole)
        feeds = _arrays(contents, ports)
    except InvalidArgument:
        if not any(file.columns for file in files):
            raise
    else:
        _warn_of_ignored_headers(files, contents)
        return feeds
    return _arrays(_assign(files, ports, _by_columns), ports)


def _assign(
    files: Sequence[_File], ports: Mapping[str, Port], read: Callable[[_File], Mapping[str, Content]]
) -> dict[str, Content]:
    """What each input gets of the files."""
    named: dict[str, Content] = {}
    unnamed: list[tuple[Path, Content]] = []
    for file in files:
        name, path, contents = file.name, file.path, read(file)
        if name and len(contents) != 1 and name not in contents:
            raise InvalidArgument(f"{path} has no array {name!r}, only {listed(contents)}. Save it under that name.")
        if name:
            contents = {name: contents[name] if name in contents else next(iter(contents.values()))}
        for key, content in contents.items():
            if key in named:
                raise InvalidArgument(f"Input {key!r} is given twice, the second time by {path}. Give it once.")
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
        headers = "".join(
            f" The columns of {file.path} are {listed(file.columns.header.names, 20)}; one of them feeds an input "
            f"that has its name and takes one value from each row."
            for file in files
            if file.columns
        )
        raise InvalidArgument(f"There is no file for {listed(missing)}. Add --input {missing[0]}=FILE.{headers}")
    return named | dict(zip(free, (content for _, content in unnamed), strict=True))


def _arrays(contents: Mapping[str, Content], ports: Mapping[str, Port]) -> dict[str, NDArray[Any]]:
    return {name: each.for_input(ports[name]) if isinstance(each, Table) else each for name, each in contents.items()}


def _warn_of_ignored_headers(files: Sequence[_File], contents: Mapping[str, Content]) -> None:
    """Warn of each file that has gone whole to an input, though its header suggests otherwise."""
    takers = {each.path: name for name, each in contents.items() if isinstance(each, Table)}
    for file in files:
        if not file.columns:
            continue
        names, taker = [port.name for port in file.columns.ports], file.name or takers[file.path]
        if names != [taker] or len(file.columns.header.names) > 1:
            logging.getLogger("splice").warning(
                f"All of {file.path} goes to input {taker!r}, though its header has a column for {listed(names)}. "
                f"If that is wrong, give the column alone with --input {names[0]}=FILE."
            )


def _split(argument: str, ports: Mapping[str, Port]) -> tuple[str, Path]:
    """An argument's input name, or the empty string, and its path. Both may hold an equals sign."""
    for name in sorted(ports, key=len, reverse=True):
        if argument.startswith(f"{name}="):
            return name, Path(argument[len(name) + 1 :])
    name, equals, rest = argument.partition("=")
    if equals and not Path(argument).exists() and Path(rest).exists():
        raise no_such_input(name, ports)
    return "", Path(argument)


def _open(name: str, path: Path, ports: Mapping[str, Port]) -> _File:
    """Read a file whose columns may feed these inputs."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise NoSuchFile(f"The input file {path} does not exist. Check the path.") from None
    except OSError as error:
        raise InvalidArgument(f"The input file {path} cannot be read: {error.strerror}.") from None
    is_text = not (_is_tensor_proto(path) or _is_numpy(path, data))
    return _File(name, path, data, find_columns(path, data, ports) if is_text else None)


def _is_tensor_proto(path: Path) -> bool:
    return path.suffix.lower() == ".pb"


def _is_numpy(path: Path, data: bytes) -> bool:
    return data.startswith((b"\x93NUMPY", b"PK\3\4", b"PK\5\6")) or path.suffix.lower() in (".npy", ".npz")


def _whole(file: _File) -> Mapping[str, Content]:
    """A file's tensors, by the names that it gives them. Text is one tensor."""
    if _is_tensor_proto(file.path):
        return _read_tensor_proto(file.path, file.data)
    if _is_numpy(file.path, file.data):
        return _read_numpy(file.path, file.data)
    table = read_table(file.path, file.data)
    return {table.title: table}


def _by_columns(file: _File) -> Mapping[str, Content]:
    """A file's tensors, with a column of text for each input that its header names."""
    if not file.columns:
        return _whole(file)
    port = file.columns.ports[0]
    if len(file.columns.header.names) == 1 and port.dtype != object:  # A title, over numbers in any layout.
        return {port.name: read_table(file.path, file.data)}
    return file.columns.read()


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
