"""Read tensor data that is stored beside a model, and nowhere else."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from splice.errors import InvalidArgument, InvalidModel, NoSuchFile
from splice.runtime.mapped import MIN_TENSOR_BYTES, MappedFile


def read_external(
    tensor: onnx.TensorProto, model: Path | None, mappings: dict[Path, MappedFile | None] | None = None
) -> NDArray[np.uint8]:
    """The tensor's bytes. With `mappings`, which gathers the files that are open, a large one is mapped."""
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location = fields.get("location", "")
    if model is None:
        raise InvalidArgument(
            f"Tensor {tensor.name!r} is stored in {location!r}, which cannot be found from a model given as bytes. "
            f"Pass the model's path."
        )
    try:
        offset = int(fields.get("offset", 0))
        size = (math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth + 7) // 8
        if offset < 0 or size < 0 or int(fields.get("length", 0)) not in (0, size):  # 0 means "not given".
            raise ValueError(f"its shape takes {size} bytes, and the record says {fields}")
        path = (model.parent / location).resolve()
        found = path.is_file()
    except (ValueError, TypeError, OSError, RuntimeError) as error:  # The last is for links that form a loop.
        raise InvalidModel(f"The external data record of tensor {tensor.name!r} is wrong: {error}.") from None
    folders = _own_folders(model)
    if Path(location).is_absolute() or ".." in Path(location).parts or not any(map(path.is_relative_to, folders)):
        raise InvalidModel(
            f"Tensor {tensor.name!r} is stored in {location!r}, outside the model's folder. "
            f"Splice reads external data only from that folder: save the model with its data beside it."
        )
    if not found:
        raise NoSuchFile(
            f"The model's external data {model.parent / location} does not exist. Put it beside the model."
        )
    if path.stat().st_size < offset + size:
        raise InvalidModel(f"{model.parent / location} is cut short: it lacks tensor {tensor.name!r}. Copy it again.")
    if mappings is not None and size >= MIN_TENSOR_BYTES:
        if path not in mappings:
            mappings[path] = MappedFile.of(path)
        if file := mappings[path]:
            return file.bytes(offset, size)
    try:
        return np.fromfile(path, np.uint8, size, offset=offset)
    except OSError as error:
        raise InvalidArgument(f"The model's external data cannot be read: {error}") from None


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
