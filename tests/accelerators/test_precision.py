import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

import splice
from splice.cli import main
from splice.testing import conform
from support.cards import CHAIN, spec
from support.models import model, session

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def in_int8(x):
    step = np.abs(x).max(initial=1e-30) / 127
    return np.rint(x / step) * step


ROUND = {
    "float16": lambda x: x.astype(np.float16).astype(np.float32),
    "bfloat16": lambda x: x.astype(ml_dtypes.bfloat16).astype(np.float32),
    "int8": in_int8,
}
FAULTS = {
    "a tenth too large": lambda a, b: 1.1 * (a @ b),
    "a term left out": lambda a, b: a[..., 1:] @ (b[1:] if b.ndim == 1 else b[..., 1:, :]),
}


def lowered(precision, declared, product=np.matmul):
    rounded, table = ROUND[precision], splice.OpTable("low")
    floats = {"check": lambda node, ctx: node.inputs[0].dtype != ir.DataType.FLOAT and "another type"}
    for name, function in {"MatMul": product, "Sub": np.subtract}.items():
        table.op(name, since=7, **floats)(lambda a, b, f=function: np.asarray(rounded(f(rounded(a), rounded(b))), "f"))
    table.op("Greater", since=7, **floats)(lambda a, b: np.asarray(rounded(a) > rounded(b)))
    return table.spec(precision=declared)


@pytest.mark.parametrize("precision", ROUND)
def test_rounding_passes_the_kit_only_where_it_is_declared(precision):
    report = conform(lowered(precision, precision), operators=["MatMul", "Sub", "Greater"])
    assert report.passed, report
    finer = {"float16": None, "bfloat16": "float16", "int8": "float16"}[precision]
    assert not conform(lowered(precision, finer), operators=["MatMul"]).passed


@pytest.mark.parametrize("precision", ROUND)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_at_each_precision(precision, fault):
    failures = conform(lowered(precision, precision, FAULTS[fault]), operators=["MatMul"]).failures
    assert {each.kind for each in failures} == {"wrong value"} and len(failures) > 10


def test_explain_shows_a_declared_precision_and_one_that_is_an_option():
    assert "card on cpu in int8" in str(session(CHAIN, spec(precision="int8")).explain())
    assert (
        session(CHAIN, ("fused", {"precision": "bfloat16"})).explain().to_dict()["partitions"][0]["precision"]
        == "bfloat16"
    )
    assert "precision" not in session(CHAIN).explain().to_dict()["partitions"][0]


def test_an_unknown_precision_is_refused():
    with pytest.raises(splice.errors.PluginError, match="Use one of 'float16', 'bfloat16', 'int8'"):
        session(CHAIN, spec(precision="fp16"))


@pytest.mark.parametrize("factor, status", [(1.0005, 0), (1.2, 1)], ids=["rounding", "a fault"])
def test_compare_allows_for_a_step_in_a_quantised_model(factor, status, tmp_path, monkeypatch):
    (tmp_path / "m.onnx").write_bytes(
        model(
            """(float[2] x) => (float[2] y) { a = Neg(x)  q = QuantizeLinear(a, one)  y = DequantizeLinear(q, one) }""",
            one=np.float32(1),
        )
    )
    np.savez(tmp_path / "feeds.npz", x=np.float32([-20.499, -30]))
    (tmp_path / f"half{status}.py").write_text(
        f"import splice\ntable = splice.OpTable('half')\ntable.op('Neg')(lambda x: -{factor} * x)\n"
        "@splice.hookimpl\ndef splice_providers():\n    return [table.spec(precision='float16')]\n"
    )
    (tmp_path / "plugins.toml").write_text(f'version = 1\n[[provider]]\nname = "half"\nmodule = "half{status}"\n')
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SPLICE_PLUGINS", str(tmp_path / "plugins.toml"))
    assert main(["compare", "m.onnx", "--provider", "half", "--input", "feeds.npz"]) == status
