import json
import re

import pytest

from splice.cli import main
from support.models import model, normal


@pytest.fixture
def path(tmp_path):
    text = "(float[n, 64] x) => (y) { [dense] a = MatMul(x, w) [relu] b = Relu(a) [odd] y = Asinh(b) }"
    (tmp_path / "m.onnx").write_bytes(model(text.replace("(y)", "(float[n, 32] y)"), w=normal(64, 32)))
    return str(tmp_path / "m.onnx")


def test_profile_shows_each_kernel_with_its_nodes_and_writes_a_trace(path, tmp_path, capsys):
    assert main(["profile", path, "--dim", "n=100", "--trace", str(tmp_path / "t.json")]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"fused Gemm 100x64, 64x32 +'dense', 'relu'", printed) and re.search("numpy Asinh +'odd'", printed)
    product, other = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert product["args"]["flops"] == 2 * 100 * 64 * 32 and product["args"]["bytes"] == 4 * (6400 + 2048 + 3200)
    assert (other["ph"], other["ts"]) == ("X", product["dur"])


def test_bench_gives_a_ratio_with_its_spread(path, capsys):
    assert main(["bench", path, "--against", "onnxruntime", "--threads", "1", "--seconds", "0.1"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"over onnxruntime's: [\d.]+x \([\d.]+ to [\d.]+\)", printed) and "results agree" in printed


def test_an_unknown_dimension_is_named(path, capsys):
    assert main(["bench", path, "--dim", "m=3"]) == 1
    assert "open dimensions are 'n'" in capsys.readouterr().err


def profiled(text, tmp_path, capsys, *arguments):
    (tmp_path / "m.onnx").write_bytes(model(text, w=normal(512, 512)))
    assert main(["profile", str(tmp_path / "m.onnx"), *arguments]) == 0
    return capsys.readouterr().out


def test_profile_says_when_the_fallback_takes_most_of_the_time(tmp_path, capsys):
    printed = profiled("(float[8, 8] x) => (y) { y = Det(x) }", tmp_path, capsys)
    assert "The fallback, numpy, takes 100% of the time, most of all in Det." in printed


@pytest.mark.parametrize("arguments", [[], ["--provider", "numpy"]], ids=["fused runs it", "numpy was asked for"])
def test_profile_has_no_remark_without_a_fallback_at_work(tmp_path, capsys, arguments):
    assert "fallback" not in profiled("(float[8, 512] x) => (y) { y = MatMul(x, w) }", tmp_path, capsys, *arguments)
