"""Say what a file is, when it is not a model."""

from __future__ import annotations

import codecs
import contextlib
import re

from splice.model import wire
from splice.ort.terms.entries import NO_ORT_FORMAT

HEAD = 512
MAX_NESTING = 30  # protobuf reads messages 100 deep, and each subgraph takes three.
TOO_NESTED = f"has subgraphs nested over {MAX_NESTING} deep, which is the limit. Flatten its If and Loop nodes."
_AGAIN = "Export or download the model again."
_UNPACK = "not an ONNX model. Unpack it, and name the .onnx file in it."
_EXPORT = "not an ONNX model. Load it into its module, and export that with torch.onnx.export."
_CONVERT = "not an ONNX model. Convert it to ONNX."

_FORMATS = {
    rb"\s*version https://git-lfs": "is a Git LFS pointer, not a model. Run `git lfs pull`.",
    rb"\s*<ir_version|\s*<\s+ir_version|ir_version:": "is ONNX as text. Load it with onnx, and save it as .onnx.",
    rb"\s*<[!?a-zA-Z]": "is an HTML or XML page, not a model. Download the raw file.",
    rb'\s*\{\s*"': "is JSON, not a model. If a download gave it, it may hold the server's error.",
    rb"PK\x03\x04.*checkpoint\.json": "is a Splice checkpoint. Open it with TrainingSession.load, and export it.",
    rb"PK\x03\x04.*(data\.pkl|/data/|archive/)": f"is a torch checkpoint, {_EXPORT}",
    rb"\x80\x02\x8a\x0al\xfc\x9c": f"is a torch checkpoint, {_EXPORT}",
    rb"\x80[\x02-\x05]": f"is a pickle or a torch checkpoint, {_CONVERT}",
    rb"PK[\x03\x05]": f"is a zip archive, {_UNPACK}",
    rb"\x1f\x8b": f"is a gzip archive, {_UNPACK}",
    rb".{257}ustar": f"is a tar archive, {_UNPACK}",
    rb"BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!": f"is a compressed archive, {_UNPACK}",
    rb".{4}ORTM": f"is in onnxruntime's own format. {NO_ORT_FORMAT}",
    rb"GGUF": f"is a GGUF file, {_CONVERT}",
    rb".{4}TFL3": f"is a TensorFlow Lite model, {_CONVERT}",
    rb"\x89HDF": f"is an HDF5 or Keras file, {_CONVERT}",
    rb"\x93NUMPY": "is a numpy array, not a model. Name the .onnx file.",
    rb"\0{16}": f"starts with zeros, as an unfinished download does. {_AGAIN}",
}


def other_format(head: bytes) -> str | None:
    """What the file is, if no model. The first bytes tell, so that a large file of another kind is never read."""
    if not head:
        return f"is empty. {_AGAIN}"
    if head[4:10] == b'\0\0\0\0{"':
        return f"is a safetensors checkpoint, {_EXPORT}"
    head = head.removeprefix(codecs.BOM_UTF8)
    if head.startswith(b"\x08"):  # ir_version, with which a model begins.
        return None
    return next((text for pattern, text in _FORMATS.items() if re.match(pattern, head, re.DOTALL)), None)


def damage(data: bytes) -> str:
    """What is wrong with data of no other known format, which protobuf refuses or finds no graph in."""
    if not data.startswith(b"\x08"):
        return f"is not an ONNX model. {_AGAIN}"
    try:
        graphs = [bounds for number, _, *bounds in wire.fields(data, 0, len(data)) if number == wire.GRAPH]
    except (wire.CutShort, IndexError):
        return f"is cut short: it is truncated after {len(data):,} bytes. {_AGAIN}"
    except ValueError:
        return f"is damaged. {_AGAIN}"
    if not graphs:
        return f"holds no graph: it is cut short, or is another ONNX message, such as a tensor. {_AGAIN}"
    if len(data) >= 2**31:
        return "is over 2 GB, which protobuf cannot read. Pass its path, or save it with external data."
    with contextlib.suppress(ValueError, IndexError):
        for _ in range(MAX_NESTING + 1):
            for wanted in (wire.NODE, wire.ATTRIBUTE, wire.BODY):
                graphs = [b for each in graphs for number, _, *b in wire.fields(data, *each) if number == wanted]
        if graphs:
            return TOO_NESTED
    return f"is damaged. {_AGAIN}"
