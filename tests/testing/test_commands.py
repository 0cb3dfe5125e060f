import json
import os
import subprocess
import sys
import tomllib
import types
from pathlib import Path

import numpy as np
import pytest

import splice
from splice.cli import main
from support.models import graph, normal

pytestmark = pytest.mark.usefixtures("in_tmp")


@pytest.fixture
def in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_new_provider_is_found_by_its_entry_point_and_passes_its_own_tests():
    assert main(["new-provider", "my-chip", "chip"]) == 0
    project = tomllib.loads(Path("chip/pyproject.toml").read_text())["project"]
    installed = Path("chip/src/splice_my_chip-0.1.0.dist-info")
    installed.mkdir()
    (installed / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    (installed / "entry_points.txt").write_text(
        "[splice]\n{} = {}".format(*project["entry-points"]["splice"].popitem())
    )
    paths = [str(Path("chip/src").resolve()), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-v", "chip"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "[MatMul] PASSED" in done.stdout and "[Conv] SKIPPED" in done.stdout, done.stdout


@pytest.mark.parametrize(
    ("name", "folder", "message"),
    [("My Chip", "a", "lower-case"), ("fused", "a", "belongs"), ("a", ".", "not an empty")],
)
def test_new_provider_overwrites_nothing_and_takes_no_bad_name(name, folder, message, capsys):
    Path("notes").write_text("mine")
    assert main(["new-provider", name, folder]) == 1
    assert message in capsys.readouterr().err and os.listdir() == ["notes"]


def test_conform_prints_a_table_and_writes_json(capsys):
    provider = "fused:target=sse2" if os.uname().machine == "x86_64" else "fused"
    assert main(["conform", provider, "--operators", "Neg", "--json", "r.json"]) == 0
    assert "Neg" in capsys.readouterr().out
    report = json.loads(Path("r.json").read_text())
    assert (report["version"], report["passed"], report["operators"]["Neg"]["failed"]) == (1, True, 0)
    assert main(["conform", "fused", "--operators", "StringConcat"]) == 1


def compare(monkeypatch, capsys, provider):
    spec = splice.ProviderSpec("suspect", 1, lambda: provider)
    module = types.SimpleNamespace(splice_providers=splice.hookimpl(lambda: [spec]))
    monkeypatch.setitem(sys.modules, "suspect", module)
    Path("plugins.toml").write_text('version = 1\n[[provider]]\nname = "suspect"\nmodule = "suspect"')
    monkeypatch.setenv("SPLICE_PLUGINS", "plugins.toml")
    body = "[first] a = Neg(x) [second] b = Tanh(a) [third] c = Neg(b) [fourth] d = Exp(c) [last] y = Neg(d)"
    Path("m.onnx").write_bytes(graph(body, {"x": normal(2, 3)}, dynamic=True))
    return main(["compare", "m.onnx", "--provider", "suspect"]), capsys.readouterr().out


def table(tanh):
    made = splice.OpTable("suspect")
    made.op("Neg")(np.negative)
    made.op("Tanh")(tanh)
    return made


@pytest.mark.parametrize(
    ("tanh", "status", "message"),
    [
        (np.tanh, 0, "suspect runs 4 of 5 nodes.\nEvery output and inner tensor agrees"),
        (np.sin, 1, "'second' (Tanh, on suspect), in 'b':\n  wrong value"),
        (lambda x: x["oops"], 1, "'second' (Tanh, on suspect), in 'b':\n  error"),
    ],
)
def test_compare_names_the_first_node_that_goes_wrong(monkeypatch, capsys, tanh, status, message):
    code, printed = compare(monkeypatch, capsys, table(tanh))
    assert code == status and message in printed


def test_compare_shows_what_a_lower_precision_costs(capsys):
    w = np.zeros((512, 256), np.float32)
    w[0] = 1 + 2.0**-9  # bfloat16 holds 1.
    w[0, 7] = 1 + 2.0**-8.5
    Path("m.onnx").write_bytes(graph("y = MatMul(x, w)", {"x": normal(3, 512)}, w=w))
    np.save("x.npy", np.ones((3, 512), np.float32))
    assert main(["compare", "m.onnx", "--provider", "fused:precision=bfloat16", "--input", "x.npy"]) == 0
    cost = "'y' is off by 0.2% (root mean square), and by 0.00276 at most. Its highest value stays in place in 0 of 3"
    assert cost in capsys.readouterr().out


def test_compare_finds_a_fault_that_shows_only_while_nodes_are_fused(monkeypatch, capsys):
    right = table(np.tanh)

    def compile(partition, ctx):
        fused = [value.name for value in partition.outputs] in (["b"], ["c"]) and len(partition.nodes) > 1
        return (table(np.sin) if fused else right).compile(partition, ctx)

    code, printed = compare(monkeypatch, capsys, types.SimpleNamespace(claim=right.claim, compile=compile))
    assert code == 1 and "'second'" in printed and "largest error" in printed
