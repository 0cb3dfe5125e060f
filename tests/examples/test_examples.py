import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import splice
from splice.testing import conform
from support.models import assert_close, graph, normal, oracle, placement, session

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def test_the_custom_operator(capsys):
    runpy.run_path(str(EXAMPLES / "custom_operator.py"), run_name="__main__")
    assert capsys.readouterr().out.startswith("[-1.  0.  5.]")


def test_federated_averaging_learns(capsys):
    runpy.run_path(str(EXAMPLES / "federated.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1].rstrip("%")) > 93


def test_the_toy_device_takes_whole_partitions_and_conforms(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    feeds, file = {"x": normal(3, 4)}, EXAMPLES / "plugins.toml"
    data = graph("a = MatMul(x, w) b = Relu(a) c = Softmax(b) y = Tanh(c)", feeds, w=normal(4, 4))
    opened = session(data, plugins_file=file)
    assert placement(opened) == [("toy", ["MatMul", "Relu"]), ("fused", ["Softmax", "Tanh"])]
    assert_close(opened.run(None, feeds), oracle(data, feeds))
    rows = ["Add", "Mul", "MatMul", "Relu", "Tanh", "(graphs)", "(device)"]
    report = conform("toy", plugins_file=file, operators=rows)
    assert report.passed and all(report.to_dict()["operators"][row]["passed"] for row in rows), report


def test_openvino_runs_a_network_first_in_line(monkeypatch):
    pytest.importorskip("openvino")
    monkeypatch.syspath_prepend(EXAMPLES / "splice_openvino/src")
    from splice_openvino import splice_providers

    feeds = {"x": normal(2, 3, 9, 9)}
    body = "a = Conv(x, w) b = Relu(a) c = GlobalAveragePool(b) d = Flatten(c) y = Sign(d)"
    data = graph(body, feeds, "y d", dynamic=True, w=normal(8, 3, 3, 3))
    opened = splice.InferenceSession(data, providers=splice_providers())
    assert placement(opened) == [("openvino", ["Conv", "Relu", "GlobalAveragePool", "Flatten"]), ("numpy", ["Sign"])]
    assert_close(opened.run(None, feeds), oracle(data, feeds))


def test_openvino_starts_from_what_it_has_compiled(monkeypatch, tmp_path):
    pytest.importorskip("openvino")
    monkeypatch.syspath_prepend(EXAMPLES / "splice_openvino/src")
    from splice_openvino import OpenVinoProvider, splice_providers

    feeds = {"x": normal(2, 3, 9, 9)}
    data = graph("a = Conv(x, w) b = Relu(a) y = Sign(b)", feeds, "y b", dynamic=True, w=normal(8, 3, 3, 3))
    with session(data, *splice_providers(), cache_dir=tmp_path) as opened:
        want = opened.run(None, feeds)
    monkeypatch.setattr(OpenVinoProvider, "compile", lambda *_: pytest.fail("It compiled again."))
    assert_close(session(data, *splice_providers(), cache_dir=tmp_path).run(None, feeds), want, tolerance=0)


def test_the_guides_code_runs():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/providers.md").read_text(), re.DOTALL)
    namespace = {}
    exec("\n".join(blocks), namespace)
    assert namespace["splice_providers"]()[0].name == "mine"


@pytest.fixture
def npu(monkeypatch, tmp_path):
    """A plugins file that lists the example for two small devices."""
    monkeypatch.syspath_prepend(EXAMPLES / "splice_npu/src")
    table = '[[provider]]\nname = "npu"\nmodule = "splice_npu"\noptions = {{ device = "npu:{}", memory = {} }}\n'
    (path := tmp_path / "plugins.toml").write_text(
        "version = 1\n" + "".join(table.format(n, 1_052_000) for n in (0, 1))
    )
    return path


def test_the_npu_conforms(npu):
    rows = ["Conv", "MaxPool", "Gemm", "(graphs)", "(device)"]
    report = conform("npu", options={"memory": 8 << 20}, plugins_file=npu, operators=rows)
    assert report.passed and all(report.to_dict()["operators"][row]["passed"] for row in rows), report


def test_a_quantised_network_spreads_over_two_npus_and_starts_again_without_compiling(npu, monkeypatch, tmp_path):
    from splice_npu import NpuProvider

    layer = """d{0} = DequantizeLinear(q{0}, s) f{0} = DequantizeLinear(w{0}, t)
        c{0} = Conv<pads = [1, 1, 1, 1]>(d{0}, f{0}) q{1} = QuantizeLinear(c{0}, s)"""
    body = f"q0 = QuantizeLinear(x, s) {layer.format(0, 1)} {layer.format(1, 2)} y = DequantizeLinear(q2, s)"
    weights = {f"w{k}": np.random.default_rng(k).integers(-9, 10, (16, 16, 3, 3), np.int8) for k in (0, 1)}
    batches = [{"x": normal(size, 16, 5, 5)} for size in (1, 2)]
    data = graph(body, batches[0], dynamic=True, s=np.float32(2**-5), t=np.float32(2**-6), **weights)
    for _ in range(2):
        with session(data, plugins_file=npu, cache_dir=tmp_path) as opened:
            for feeds in batches:
                assert_close(opened.run(None, feeds), oracle(data, feeds), tolerance=0)
            assert [name for name, ops in placement(opened) if "Conv" in ops] == ["npu", "npu@npu:1"]
            assert {"tensor": "q1", "source": "npu:0", "target": "npu:1"} in opened.explain().to_dict()["transfers"]
        monkeypatch.setattr(NpuProvider, "compile", lambda *_: pytest.fail("It compiled again."))
