"""Numbers and plugins.toml as people save them, and spoilt. Each is read rightly or refused with a typed error."""

import io
import json
import tempfile
from pathlib import Path

import numpy as np

from fuzz.files import mutated_bytes, pick
from splice.cli.inputs import read_feeds
from splice.errors import SpliceError
from splice.plugins.config import load_config
from splice.runtime.ports import Port

PLUGINS = (
    b'version = 1\norder = ["fused"]\n[[provider]]\nname = "fused"\nenabled = true\noptions = { target = "avx2" }\n'
)
JUNK = ["NA", "n/a", "null", "?", "-", "1.2.3", "12abc", "#REF!", "1e", "--1", "0x1F", "1_000", "5%", "$3", "oops"]


def written(rng, cells, separator):
    quote, pad = pick(rng, ["", "", "", '"']), pick(rng, ["", "", " "])
    rows = [(separator + pad).join(quote + cell + quote for cell in row) for row in cells]
    if rng.random() < 0.2:
        rows = [f"[{row}]," for row in rows]
        rows[0], rows[-1] = (f"[{rows[0][:-1]}]",) * 2 if len(rows) == 1 else (f"[{rows[0]}", f"{rows[-1][:-1]}]")
    if rng.random() < 0.3:
        rows.insert(rng.integers(len(rows) + 1), pick(rng, ["", "  ", separator * 2, "# a remark"]))
    if rng.random() < 0.3:
        rows.insert(
            0, separator.join(f"{pick(rng, ['x', 'col_', 'Feature '])}{chr(97 + i)}" for i in range(len(cells[0])))
        )
    if rng.random() < 0.2:
        rows[:0] = [pick(rng, ["Readings", "Results of run 7", "Größe in mm"]), *[""] * rng.integers(2)]
    ending = pick(rng, ["\n", "\r\n", "\r"])
    return (ending.join(rows) + ending * rng.integers(3)).encode(pick(rng, ["utf-8", "utf-8-sig", "utf-16", "cp1252"]))


def variant(rng):
    """The bytes, the input, the array that they may be read as, and whether they may be refused."""
    shape, dtype = tuple(rng.integers(1, 5, 2)), np.dtype(pick(rng, [np.float32, np.float64, np.int64, np.uint8]))
    array = (rng.standard_normal(shape) * 10.0 ** rng.integers(-3, 6)).astype(np.int64 if dtype.kind != "f" else dtype)
    array = array.astype(dtype)
    port = Port("x", "", dtype, (pick(rng, ["n", int(shape[0])]), int(shape[1])))
    cells, separator = [[str(x) for x in row] for row in array], pick(rng, [",", ";", "\t", " ", "|"])
    match rng.integers(8):
        case 0:
            return json.dumps(array.tolist(), indent=pick(rng, [None, 1])).encode(), port, array, False
        case 1:  # Decimal commas. Between other commas, nothing tells them from separators.
            cells = [[cell.replace(".", ",") for cell in row] for row in cells]
            return written(rng, cells, separator.replace(",", ";")), port, array, True
        case 2:
            row = rng.integers(shape[0])
            cells[row][rng.integers(shape[1])] = pick(rng, JUNK)
            if shape[1] > 1 or row:  # Else it is a header.
                return written(rng, cells, separator), port, None, True
        case 3:
            return mutated_bytes(rng, written(rng, cells, separator)), port, ..., True
        case 4:
            save, file = pick(rng, [np.save, np.savez, np.savez_compressed]), io.BytesIO()
            save(file, array)
            return mutated_bytes(rng, file.getvalue()), port, ..., True
    return written(rng, [[str(x) for x in row] for row in array], separator), port, array, False


def findings(seed, _folder):
    rng = np.random.default_rng([5, seed])
    data, port, want, may_refuse = variant(rng)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "x.txt")
        path.write_bytes(data)
        try:
            got = read_feeds([str(path)], {"x": port})["x"]
            if want is not ... and not np.array_equal(got, want):
                yield f"{data!r} as {port.shape} is misread as {got.tolist()}"
        except Exception as error:
            if not (may_refuse and isinstance(error, SpliceError)):
                yield f"{data!r}: {type(error).__name__}: {error}"
        data = mutated_bytes(rng, PLUGINS)
        path.write_bytes(data)
        try:
            load_config(path)
        except SpliceError:
            pass
        except Exception as error:
            yield f"{data!r}: {type(error).__name__}: {error}"
