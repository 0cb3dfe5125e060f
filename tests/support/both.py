"""Run a program that is written for onnxruntime on both it and Splice."""

from functools import wraps

import numpy as np
import onnxruntime
import pytest

import splice


def on_both(program):
    """A test that calls the program with each as `ort`. What it returns must be the same."""

    @wraps(program)
    def test(**arguments):
        onnxruntime.set_default_logger_severity(4)
        theirs, ours = (program(**arguments | {"ort": ort}) for ort in (onnxruntime, splice))
        assert theirs is not None
        np.testing.assert_equal(ours, theirs)

    return pytest.mark.parametrize("ort", ["both"])(test)


def native(ort):
    """The module of onnxruntime's native classes, or what stands for it."""
    return ort.capi._pybind_state
