"""A model's files as they were when they were first read. Reading them needs no onnx."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from splice.errors import InvalidArgument, InvalidModel, InvalidProtobuf, NoSuchFile, SpliceError
from splice.model import diagnose
from splice.runtime.mapped import MappedFile, written_over
from splice.system.hashing import digest_of_pieces
from splice.system.wording import listed

ModelArgument = str | os.PathLike[str] | bytes | bytearray | memoryview
Contents = bytes | MappedFile

_MODEL = None  # In the place of an external file's path.


class _NotAModel(InvalidArgument, TypeError):
    """The model is neither a path nor bytes. It is a TypeError too, as in onnxruntime."""


class ModelFiles:
    """Holds the model and its external data, mapped or in memory, so that they can be parsed later.

    `folder` has the external data of a model that comes as bytes.
    """

    def __init__(self, model: ModelArgument, folder: str = "") -> None:
        self.full_name = ""
        """The absolute path of an ordinary file. "" for bytes, a pipe, or a file that only a process holds."""
        if isinstance(model, bytes | bytearray | memoryview):
            self.name, self.path = "The data", Path(folder, "model.onnx") if folder else None
            contents: Contents = bytes(model)
            _check_head(contents[: diagnose.HEAD], self.name)
        elif isinstance(model, str | os.PathLike):
            self.path = Path(os.fsdecode(model))
            self.name = str(self.path)
            contents, is_named = _read_model(self.path)
            self.full_name = os.path.abspath(self.path) if is_named else ""
        else:
            raise _NotAModel(
                f"The model must be a path or bytes, but got {type(model).__name__}. "
                f"For an onnx.ModelProto, pass model.SerializeToString()."
            )
        self.used: dict[str, Path] = {}
        """The external files that have been asked for, by the locations that the model gives."""
        self._contents: dict[Path | None, Contents] = {_MODEL: contents}
        self._digests: dict[Path | None, str] = {}
        self._released = False

    def model(self) -> Contents:
        return self._contents[_MODEL]

    def external(self, location: str, tensor: str) -> Contents:
        """A file beside the model. `tensor` names one that is stored in it, for messages."""
        if location not in self.used:
            path = self._located(location, tensor)
            if path not in self._contents:
                try:
                    self._contents[path] = MappedFile.of(path) or path.read_bytes()
                except OSError as error:
                    raise InvalidArgument(f"The model's external data cannot be read: {error}") from None
            self.used[location] = path
        return self._contents[self.used[location]]

    def can_be_hashed(self) -> bool:
        return _MODEL in self._digests or not self._released

    def digest(self, location: str | None = None) -> str:
        """A hash of the model, or of an external file that has been asked for."""
        path = _MODEL if location is None else self.used[location]
        if path not in self._digests:
            self._digests[path] = _digest(self._contents[path])
        return self._digests[path]

    def check(self) -> None:
        """Raise if a mapped file no longer has its digest. That notices a rewrite which has kept its size and time."""
        for path, contents in list(self._contents.items()):
            if isinstance(contents, MappedFile) and path in self._digests:
                with contents.comparing():
                    if _digest(contents) != self._digests[path]:
                        raise written_over(contents.path)

    def release(self) -> None:
        """Let go of the files that are in memory, once they are parsed. If the model has a digest, all get one."""
        for location in self.used if _MODEL in self._digests else ():
            self.digest(location)
        self._released = True
        self._contents = {path: each for path, each in self._contents.items() if isinstance(each, MappedFile)}

    def _located(self, location: str, tensor: str) -> Path:
        model = self.path
        if model is None:
            raise InvalidArgument(
                f"Tensor {tensor!r} is stored in {location!r}, which cannot be found from a model given as bytes. "
                f"Pass the model's path, or give that file to add_external_initializers_from_files_in_memory."
            )
        try:
            path = (model.parent / location).resolve()
            found = path.is_file()
        except (ValueError, TypeError, OSError, RuntimeError) as error:  # The last is for links that form a loop.
            raise wrong_record(tensor, error) from None
        folders = _own_folders(model)
        if Path(location).is_absolute() or ".." in Path(location).parts or not any(map(path.is_relative_to, folders)):
            raise InvalidModel(
                f"Tensor {tensor!r} is stored in {location!r}, outside the model's folder. "
                f"Splice reads external data only from that folder: save the model with its data beside it."
            )
        if not found:
            raise NoSuchFile(
                f"The model's external data {model.parent / location} does not exist. Put it beside the model."
            )
        return path


def wrong_record(tensor: str, error: Exception) -> InvalidModel:
    return InvalidModel(f"The external data record of tensor {tensor!r} is wrong: {error}.")


def _read_model(path: Path) -> tuple[Contents, bool]:
    """The file, and whether it is an ordinary one with a name."""
    try:
        with path.open("rb") as file:
            status, head = os.fstat(file.fileno()), file.read(diagnose.HEAD)
            _check_head(head, str(path))
            return MappedFile.of(path) or head + file.read(), stat.S_ISREG(status.st_mode) and status.st_nlink > 0
    except SpliceError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise NoSuchFile(f"The model {path} does not exist. Check the path.") from None
    except IsADirectoryError:
        found = listed(sorted(each.name for each in path.glob("*.onnx")), 4)
        raise InvalidProtobuf(f"{path} is a folder. Name the .onnx file in it; it has {found}.") from None
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"The model {str(path)[:200]!r} cannot be read: {error}") from None


def _check_head(head: bytes, name: str) -> None:
    if found := diagnose.other_format(head):
        raise InvalidProtobuf(f"{name} {found}")


def _digest(contents: Contents) -> str:
    return digest_of_pieces(contents.pieces() if isinstance(contents, MappedFile) else [contents])


def _own_folders(model: Path) -> list[Path]:
    """The folders into which a link beside the model may lead.

    They are the model's own, and the one that the model's link leads to. In a Hugging Face cache, whose snapshots are
    links, they are also the blobs of the repository and those that the repositories share.
    """
    folder = model.parent.resolve()
    folders = [folder, model.resolve().parent]
    for above in folder.parents:
        if above.name == "snapshots" and above.parent.name.startswith(("models--", "datasets--", "spaces--")):
            folders += [(above.parent / "blobs").resolve(), (above.parent.parent / "blobs").resolve()]
    return folders
