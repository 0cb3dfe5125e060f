import os
import sys

import numpy as np
import onnx
import pytest

from splice import errors
from splice.runtime import mapped
from support.models import PROVIDERS, alone, assert_close, graph, ints, normal, oracle, session

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="nothing is mapped there")

FEEDS = {"i": ints(3, 299)}
BODY = "e = Gather(table, i) t = Transpose(table) a = MatMul(e, t) b = Add(a, bias) y = MatMul(b, w)"
MODEL = graph(BODY, FEEDS, table=normal(300, 70), bias=normal(300), w=normal(300, 99))


@pytest.fixture(params=["inside", "external"])
def path(request, tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "MIN_FILE_BYTES", 1)
    model = onnx.ModelProto.FromString(MODEL)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=request.param == "external", location="m.data")
    return tmp_path / "m.onnx"


def overwrite(folder):
    for file in folder.iterdir():
        file.write_bytes(b"gone")


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_loaded_session_no_longer_needs_its_file(path, provider):
    opened = alone(path, provider)
    weights = opened._opened.source.weights
    assert {name for name in weights if mapped.file_behind(weights[name]) is not None} == {"table", "w"}
    overwrite(path.parent)
    assert_close(opened.run(None, FEEDS), oracle(MODEL, FEEDS))
    with pytest.raises(errors.InvalidModel, match="was written over"):
        opened.run(["b"], FEEDS)


def test_a_file_that_is_deleted_or_renamed_over_still_serves_new_plans(path):
    opened = session(path)
    for file in list(path.parent.iterdir()):
        os.unlink(file)
    assert_close(opened.run(["e"], FEEDS), [normal(300, 70)[FEEDS["i"]]])


def test_a_large_file_that_is_cut_short_is_named_so(path):
    path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(errors.InvalidModel, match="cut short"):
        session(path)


def test_a_weight_that_is_an_output_is_the_callers_own(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "MIN_FILE_BYTES", 1)
    (path := tmp_path / "m.onnx").write_bytes(graph("y = Transpose(w)", {}, w=normal(300, 99)))
    opened = session(path)
    overwrite(tmp_path)
    np.testing.assert_array_equal(opened.run(None, {})[0], normal(300, 99).T)
