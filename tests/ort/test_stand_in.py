"""Splice under the name onnxruntime. Each program has a process of its own."""

import subprocess
import sys

import onnxruntime  # noqa: F401
import pytest

import splice
from splice.errors import InvalidArgument
from support.models import model, normal

CLIENT = """
import importlib.metadata, importlib.util, multiprocessing, sys
import numpy as np
import onnxruntime as ort
from onnxruntime.capi import _pybind_state as C
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, NotImplemented, OrtValueVector
from onnxruntime.capi.onnxruntime_inference_collection import check_and_normalize_provider_args, get_ort_device_type
from onnxruntime.transformers.io_binding_helper import TypeHelper

def work():
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = ort.InferenceSession("m.onnx", options)
    assert [each.ep_name for each in session.get_provider_graph_assignment_info()] == ["CPUExecutionProvider"]
    assert session.get_providers() == ["CPUExecutionProvider"] and session._model_path == "m.onnx"
    assert TypeHelper.get_io_numpy_type_map(session) == {"x": np.float32, "y": np.float32}
    assert "fused" in str(session.explain()) and not any("pybind11_state" in line for line in open("/proc/self/maps"))

if __name__ == "__main__":
    assert importlib.util.find_spec("onnxruntime") and not importlib.util.find_spec("onnxruntime.training")
    assert importlib.metadata.version("onnxruntime") == ort.__version__ >= "1.19"
    assert C.SessionOptions is ort.SessionOptions and C.get_available_providers()[-1] == "CPUExecutionProvider"
    work()
    child = multiprocessing.get_context("spawn").Process(target=work)
    child.start()
    child.join()
    try:
        ort.InferenceSession("odd.onnx")
    except NotImplemented:
        print(child.exitcode, *sys.argv[1:])
"""
HIDE_THE_REAL_ONE = """
import importlib.machinery as m, splice
find = m.PathFinder.find_spec
m.PathFinder.find_spec = lambda name, path=None, _=None: None if name == "onnxruntime" and path else find(name, path)
"""


@pytest.fixture
def python(tmp_path):
    (tmp_path / "m.onnx").write_bytes(
        model("(float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    )
    (tmp_path / "odd.onnx").write_bytes(model("(float[n] x) => (float[n] y) { y = test.Odd(x) }"))
    (tmp_path / "client.py").write_text(CLIENT)

    def run(*arguments):
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=300)
        return (done.stdout or done.stderr).strip()

    return run


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize("target", ["client.py", "-m client"])
def test_a_library_finds_splice_in_every_way_and_so_do_its_children(python, target):
    assert python("-m", "splice.compat", *target.split(), "-h", "two") == "0 -h two"


def test_the_tools_of_an_installed_onnxruntime_run_on_splice(python):
    program = """import splice; splice.install_as_onnxruntime(); splice.install_as_onnxruntime()
from onnxruntime.quantization import quantize_dynamic
quantize_dynamic("m.onnx", "q.onnx")
print("MatMulInteger" in str(splice.InferenceSession("q.onnx").explain()))"""
    assert python("-c", program) == "True"


def test_without_onnxruntime_its_tools_say_what_to_install(python):
    program = (
        "splice.install_as_onnxruntime(); import onnxruntime.capi.onnxruntime_pybind11_state, onnxruntime.quantization"
    )
    assert python("-c", HIDE_THE_REAL_ONE + program).endswith("its tools then run on Splice.")


def test_it_is_too_late_once_onnxruntime_is_imported():
    with pytest.raises(InvalidArgument, match="before importing"):
        splice.install_as_onnxruntime()


def test_a_missing_script_is_one_line(python):
    assert python("-m", "splice.compat", "nothing.py") == "The script nothing.py does not exist. Check the path."
