import os
import shutil
import subprocess
import sys

import pytest

from splice.cli import main
from splice_fused.native import cpu
from support.models import assert_close, model, normal, session
from support.stored import has_compiled
from support.targets import RUNNABLE

X, W = normal(3, 40), normal(40, 30)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SPLICE_CACHE_DIR", "own")
    (tmp_path / "m.onnx").write_bytes(model("(float[n, 40] x) => (y) { y = MatMul(x, w) }", w=W))
    return tmp_path / "m.onnx"


def compiles(path, *providers, x=X, **settings):
    with session(path, *providers, **settings) as opened:
        assert_close(opened.run(None, {"x": x}), [x @ W])
        return has_compiled(opened)


def listing(folder):
    return {each: (each.stat().st_size, each.stat().st_mtime_ns) for each in folder.rglob("*")}


@pytest.mark.parametrize("threads", [1, 5])
def test_a_filled_folder_serves_a_copy_of_the_model_from_anywhere_and_is_not_written(path, monkeypatch, threads):
    assert main(["compile", "m.onnx", "--cache", "built"]) == 0
    shipped = shutil.copytree("built", path.parent / "shipped", copy_function=shutil.copy)
    copy, before = shutil.copy(path, "copy.onnx"), listing(shipped)
    assert not compiles(copy, cache_dir=shipped, intra_op_num_threads=threads)
    assert not compiles(path.read_bytes(), "CPUExecutionProvider", cache_dir=shipped)
    monkeypatch.setenv("SPLICE_CACHE_DIR", "shipped")
    assert not compiles(copy)
    assert listing(shipped) == before


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such mode bits")
def test_another_user_can_use_a_filled_folder(path, monkeypatch):
    mask = os.umask(0o022)
    try:
        assert main(["compile", "m.onnx", "--cache", "built"]) == 0
    finally:
        os.umask(mask)
    assert all(each.stat().st_mode & 0o004 for each in (path.parent / "built/compiled").iterdir())
    monkeypatch.setattr(os, "getuid", lambda: 4242)
    assert not compiles(path, cache_dir="built")


def test_a_folder_beside_the_model_is_not_used_unless_it_is_named(path):
    assert main(["compile", "m.onnx", "--cache", "."]) == 0
    assert compiles(path)


@pytest.mark.parametrize("target", [None, RUNNABLE[0]])
def test_only_a_named_target_serves_another_model_of_cpu_and_only_one_with_its_features(path, monkeypatch, target):
    assert main(["compile", "m.onnx", "--cache", "built", *(["--target", target] if target else [])]) == 0
    _, features = cpu.identity()
    monkeypatch.setattr(cpu, "identity", lambda: ("newer", features))
    assert compiles(path, cache_dir="built") == (target is None)
    monkeypatch.setattr(cpu, "identity", lambda: ("older", frozenset()))
    assert compiles(path, cache_dir="built")


def test_dim_stores_what_those_sizes_need_and_a_second_command_adds_to_the_first(path):
    assert main(["compile", "m.onnx", "--cache", "built", "--dim", "n=0"]) == 0
    assert main(["compile", "m.onnx", "--cache", "built", "--dim", "n=3"]) == 0
    assert not compiles(path, cache_dir="built", x=X[:0]) and not compiles(path, cache_dir="built")


def test_the_size_limit_does_not_reach_what_is_compiled_ahead(path, monkeypatch):
    monkeypatch.setenv("SPLICE_CACHE_LIMIT", "0")
    assert main(["compile", "m.onnx"]) == 0
    assert compiles(path, "numpy") and not compiles(path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--target vax", "cannot run the target 'vax'"),
        ("--target avx2 --provider numpy", "None of the providers has the option target"),
        ("--dim m=1", "The open dimensions are 'n'"),
        ("--cache m.onnx/within", "cannot be written"),
        ("--cache=", "The cache is turned off"),
        ("--provider fused:guard_pages=true", "Nothing was stored"),
    ],
)
def test_compile_says_why_it_fails(path, capsys, arguments, message):
    assert main(["compile", "m.onnx", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


def test_cache_lists_and_clears_only_its_own_files(path, capsys):
    assert main(["cache"]) == 0 and "holds 0" in capsys.readouterr().out
    assert compiles(path) and main(["compile", "m.onnx", "--provider", "numpy"]) == 0
    (path.parent / "own/code").mkdir(exist_ok=True)
    (mine := path.parent / f"own/code/backup_{'0' * 40}").write_text("mine")
    capsys.readouterr()
    assert main(["cache", "list"]) == 0
    _, ahead, used, _ = capsys.readouterr().out.splitlines()
    assert "compiled ahead" in ahead and "fused, numpy" in used and used.endswith(str(path))
    assert main(["cache", "clear"]) == 0
    assert [each for each in (path.parent / "own").rglob("*") if each.is_file()] == [mine]
    assert compiles(path)


def test_help_imports_no_library():
    script = """if True:
        import contextlib, sys, splice.cli
        with contextlib.suppress(SystemExit):
            splice.cli.main(["--help"])
        assert not {"numpy", "onnx", "pluggy"} & sys.modules.keys()
    """
    assert "compile" in subprocess.check_output([sys.executable, "-c", script], text=True)
