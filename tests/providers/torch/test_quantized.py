"""Operators on 8-bit integers."""

import os
import subprocess
import sys

import numpy as np
import pytest

from support.contrib import call, octets
from support.models import graph, normal
from support.torch_operators import assert_like_numpy, on_all_devices, on_real_devices, run

SIGNS = pytest.mark.parametrize(
    ("left", "right"), [(np.uint8, np.int8), (np.uint8, np.uint8), (np.int8, np.int8), (np.int8, np.uint8)]
)
SCALE, ZERO = np.float32(0.05), np.uint8(120)
X = octets(2, 3, 6, 5), SCALE, ZERO
Y = octets(2, 3, 6, 5, seed=1), np.float32(0.03), np.uint8(7)


@on_all_devices
@SIGNS
@pytest.mark.parametrize("zeros", ["none", "left", "right", "each"])
@pytest.mark.parametrize(("rows", "depth", "columns"), [((1,), 64, 24), ((2, 16), 40, 8), ((3,), 7, 5), ((0,), 8, 8)])
def test_products_are_exact(device, left, right, zeros, rows, depth, columns):
    points = {
        "none": (),
        "left": (octets(dtype=left),),
        "right": (None, octets(1, dtype=right)),
        "each": (octets(*rows, 1, dtype=left), octets(columns, dtype=right)),
    }
    factors = octets(*rows, depth, dtype=left), octets(depth, columns, dtype=right)
    assert_like_numpy(device, *call("MatMulInteger", *factors, *points[zeros], domain=""))


@on_real_devices
def test_factors_that_are_fed_and_transposed(device):
    feeds = {"a": octets(16, 1), "b": octets(8, 16), "zero": np.array(ZERO)}
    body = "left = Transpose(a) right = Transpose(b) y = MatMulInteger(left, right, zero, zero)"
    assert_like_numpy(device, graph(body, feeds), feeds)


EXTREME = call("MatMulInteger", np.full((40, 512), 255, np.uint8), np.full((512, 64), 127, np.int8), domain="")


@on_real_devices
def test_the_largest_products_do_not_saturate(device):
    assert (run(device, *EXTREME)[0] == 255 * 127 * 512).all()


def test_nor_do_they_without_vnni(tmp_path):
    (tmp_path / "model.onnx").write_bytes(EXTREME[0])
    script = """import numpy, splice, sys
session = splice.InferenceSession(sys.argv[1], splice.SessionOptions(allow_fallback=False), ["torch"])
print(*numpy.unique(session.run(None, {"i0": numpy.full((40, 512), 255, "uint8")})[0]))"""
    command, settings = [sys.executable, "-c", script, tmp_path / "model.onnx"], {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | settings)
    assert result.stdout.split() == [str(255 * 127 * 512)]


@on_all_devices
@SIGNS
@pytest.mark.parametrize(
    ("window", "image", "filters"),
    [
        ("<strides = [2, 1], dilations = [1, 2], pads = [1, 0, 2, 1]>", (2, 8, 7, 6), (16, 8, 3, 2)),
        ('<auto_pad = "SAME_LOWER">', (1, 4, 9), (8, 4, 2)),
        ("", (1, 8, 1, 1), (8, 8, 1, 1)),
        ("<group = 2, pads = [1, 1, 1, 1]>", (1, 16, 4, 4), (8, 8, 3, 3)),
    ],
    ids=["image", "line", "pixel", "groups"],
)
def test_convolutions_are_exact(device, left, right, window, image, filters):
    inputs = (
        octets(*image, dtype=left),
        octets(*filters, dtype=right),
        octets(dtype=left),
        octets(filters[0], dtype=right),
    )
    assert_like_numpy(device, *call(f"ConvInteger{window}", *inputs, domain=""))
    assert_like_numpy(device, *call(f"ConvInteger{window}", *inputs[:2], domain=""))


GEMM = octets(5, 16), SCALE, ZERO, octets(8, 16), np.abs(normal(8)) / 99, octets(8), octets(8, dtype=np.int32)
FILTERS = octets(8, 8, 3, 3), np.abs(normal(8)) / 999, octets(8)
POOL = "kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 0], ceil_mode = 1"
CASES = [
    ("QGemm<transB = 1, alpha = 0.5>", *GEMM),
    ("QGemm<transB = 1>", *GEMM, np.float32(0.9), ZERO),
    ("DynamicQuantizeMatMul", normal(2, 3, 16), octets(16, 8), normal(8), octets(8), normal(8, seed=1)),
    ("MatMulIntegerToFloat", octets(3, 16), octets(16, 8), SCALE, normal(8), ZERO, octets(8)),
    ("QLinearConv<channels_last = 1>", octets(1, 5, 5, 8), SCALE, ZERO, *FILTERS, np.float32(0.09), ZERO),
    ("QuantizeLinear", normal(3, 4), SCALE, ZERO),
    ("DequantizeLinear", *X),
    ("QLinearAdd", *X, *Y, np.float32(0.0713), ZERO),
    ("QLinearMul", *X, *Y, np.float32(0.2171)),
    ("QLinearSigmoid", *X, np.float32(1 / 255), None),
    ("QLinearLeakyRelu<alpha = 0.13>", *X, np.float32(0.0713), ZERO),
    ("QLinearSoftmax<axis = 2, opset = 13>", *X, np.float32(1 / 256), np.uint8(0)),
    ("QLinearSoftmax<axis = 2, opset = 11>", *X, np.float32(1 / 256), np.uint8(0)),
    (f"QLinearAveragePool<{POOL}>", *X, np.float32(0.0713), ZERO),
    (f"QLinearAveragePool<{POOL}, count_include_pad = 1, channels_last = 1>", *X, np.float32(0.0713), ZERO),
    ("QLinearGlobalAveragePool<channels_last = 1>", *X, np.float32(0.0713), ZERO),
    ("QLinearReduceMean<axes = [1, 3], keepdims = 1>", *X, np.float32(0.0713), ZERO),
    ("QLinearConcat<axis = 1>", np.float32(0.0713), ZERO, *X, *Y),
    ("QLinearWhere", normal(6, 5) > 0, *X, *Y, np.float32(0.0713), ZERO),
]


@on_all_devices
@pytest.mark.parametrize("case", CASES, ids=[case[0].split("<")[0] for case in CASES])
def test_onnxruntimes_quantised_operators(device, case):
    assert_like_numpy(device, *call(*case))
