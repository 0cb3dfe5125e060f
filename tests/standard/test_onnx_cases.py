"""The cases that ship with onnx, run through `splice.backend`."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx.backend.test
import pytest
from onnx.backend.test.loader import DATA_DIR, load_model_tests

import splice.backend
from splice.testing.case import plain
from splice.testing.standard import DISPUTED

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Making the cases overflows and divides by zero on purpose.
    # Older releases of onnx also have cases converted from PyTorch.
    KINDS = ["node", "simple", *(folder.name for folder in Path(DATA_DIR).glob("pytorch-*"))]
    CASES = [case for kind in KINDS for case in load_model_tests(kind=kind)]


def contents(case):
    if case.model is not None:
        return case.model, case.data_sets
    folder = Path(case.model_dir)
    data_sets = [
        [[onnx.load_tensor(file) for file in sorted(each.glob(f"{side}_*.pb"))] for side in ("input", "output")]
        for each in folder.glob("test_data_set*")
    ]
    return onnx.load(folder / "model.onnx"), data_sets


def assert_same(got, want, case):
    if isinstance(want, list):
        for actual, expected in zip(got, want, strict=True):
            assert_same(actual, expected, case)
    elif want is None:
        assert got is None
    elif want.dtype.kind in "OU":
        assert (got.shape, got.tolist()) == (want.shape, want.tolist())
    elif "float" not in want.dtype.name:
        np.testing.assert_array_equal(got, want, strict=True)
    else:
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        rtol = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol  # As in onnx's own runner.
        np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol, case.atol)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case):
    """Each case on numpy. The conformance kit runs them on the other providers."""
    model, data_sets = contents(case)
    prepared = splice.backend.prepare(model, providers=["numpy"])
    for inputs, outputs in data_sets:
        got = prepared.run(plain(list(inputs)))
        try:
            assert_same(got, plain(list(outputs)), case)
        except AssertionError:
            for pattern, reason in DISPUTED.items():
                if re.fullmatch(pattern, case.name):  # Only its values are disputed.
                    assert [(y.dtype, y.shape) for y in got] == [(y.dtype, y.shape) for y in plain(list(outputs))]
                    pytest.xfail(reason)
            raise


def test_onnxs_own_runner_accepts_the_backend():
    runner = onnx.backend.test.BackendTest(splice.backend, __name__)
    for name in ("test_add_cpu", "test_if_cpu"):
        getattr(runner.test_cases["OnnxBackendNodeModelTest"](name), name)()
    assert not splice.backend.supports_device("CUDA")


def test_a_single_node_runs():
    node = onnx.helper.make_node("Sub", ["a", "b"], ["c"])
    assert splice.backend.run_node(node, [np.float32([3]), np.float32([1])])["c"].tolist() == [2]
