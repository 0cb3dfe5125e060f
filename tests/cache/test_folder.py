"""Whatever happens to the cache's folder costs only a compile."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from splice.cache import folder, packs
from splice.cache.entry import read_entry
from splice.cache.plain import decoded
from splice.errors import InvalidArgument
from splice_fused.native import cpu
from support.models import assert_close, model, normal, session
from support.stored import has_compiled

X, W = normal(3, 200), normal(200, 100)
FEEDS = {"x": X}
posix = pytest.mark.skipif(sys.platform == "win32", reason="It needs POSIX's signals, limits or mode bits.")
START = """
import os, sys, numpy as np, splice
def answer():
    (y,) = splice.InferenceSession(sys.argv[1]).run(None, {"x": np.ones((3, 200), np.float32)})
    print(round(float(y.sum()), 1), "compiled" if "onnx" in sys.modules else "loaded", flush=True)
"""
SUM = str(round(3 * float(W.sum()), 1))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SPLICE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def path(cache):
    return saved(cache.parent / "m.onnx", W)


def saved(path, w):
    path.write_bytes(model("(float[n, 200] x) => (y) { y = MatMul(x, w) }", w=w))
    return path


def compiles(path, w=W, **settings):
    with session(path, **settings) as opened:
        assert_close(opened.run(None, FEEDS), [X @ w])
        return has_compiled(opened)


def process(path, script="answer()"):
    return subprocess.Popen(
        [sys.executable, "-c", START + script, path], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def words(running):
    return running.communicate(timeout=200)[0].decode().split()


def flipped(data):
    return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]


DAMAGE = {
    "a flipped bit": flipped,
    "cut short": lambda data: data[:-64],
    "empty": lambda data: b"",
    "zeros": lambda data: bytes(len(data)),
    "longer": lambda data: data + b"\0",
    "evicted": None,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("kind", ["plan", "weights", "mapped weights"])
def test_a_damaged_file_is_made_again(path, cache, monkeypatch, kind, damage):
    if kind == "mapped weights":
        monkeypatch.setattr(packs, "_MIN_MAPPED_BYTES", 1)
    assert compiles(path)
    (file,) = cache.glob(f"plans/*.{kind.split()[-1]}")
    if DAMAGE[damage]:
        file.write_bytes(DAMAGE[damage](file.read_bytes()))
    else:
        file.unlink()
    assert [compiles(path), compiles(path)] == [True, False]


@pytest.mark.parametrize("kind", ["plan", "weights"])
def test_another_models_file_under_this_ones_name_is_not_used(path, cache, kind):
    other = saved(path.with_name("other.onnx"), -W)
    assert compiles(path)
    (own,) = cache.glob(f"plans/*.{kind}")
    assert compiles(other, -W)
    (foreign,) = set(cache.glob(f"plans/*.{kind}")) - {own}
    shutil.copy(foreign, own)
    assert [compiles(path), compiles(path)] == [True, False]


def test_an_entry_of_format_1_is_read_and_one_of_another_is_compiled_anew(path, cache):
    (sample,) = (Path(__file__).parent / "version1").glob("*.plan")
    entry = read_entry(sample)
    ((text, (place,)),) = entry.records.values()
    state = decoded(text, [packs.opened(sample.with_name(place.pack))[place.offset :][: place.size]])
    assert (entry.providers, state["constants"]["w"].tolist()) == (["numpy"], [1, 2, 3])
    assert compiles(path)
    (file,) = cache.glob("plans/*.plan")
    file.write_bytes(file.read_bytes().replace(b"splice-plans 1", b"splice-plans 2"))
    assert compiles(path)


@posix
def test_a_running_session_survives_the_removal_of_the_cache(path, cache, monkeypatch):
    monkeypatch.setattr(packs, "_MIN_MAPPED_BYTES", 1)
    assert compiles(path)
    with session(path) as opened:
        shutil.rmtree(cache / "plans")
        assert_close(opened.run(None, FEEDS), [X @ W])
        assert opened.run(None, {"x": X[:0]})[0].shape == (0, 100)
    assert not compiles(path)


def test_a_temporary_folder_that_is_gone_is_not_made_again(path):
    with tempfile.TemporaryDirectory() as place:
        opened = session(path, cache_dir=place)
    opened.close()
    assert not os.path.exists(place)


@pytest.mark.parametrize("how", ["option", "variable"])
def test_the_cache_can_be_turned_off(path, cache, monkeypatch, how):
    monkeypatch.chdir(path.parent)
    monkeypatch.setattr("splice_fused.generate.jit._names", {})
    if how == "variable":
        monkeypatch.setenv("SPLICE_CACHE_DIR", "")
    settings = {"cache_dir": ""} if how == "option" else {}
    assert compiles(path, **settings) and compiles(path, **settings)
    assert os.listdir() == ["m.onnx"]


def test_a_folder_that_cannot_be_made_costs_only_a_compile(path):
    assert compiles(path, cache_dir=path / "within a file") and compiles(path, cache_dir=path / "within a file")


@posix
def test_entries_are_private_and_a_folder_that_others_can_write_is_not_used(path, cache, caplog):
    assert compiles(path)
    assert all(each.stat().st_mode & 0o077 == 0 for each in (cache / "plans", *cache.glob("plans/*")))
    (cache / "plans").chmod(0o777)
    assert compiles(path)
    assert "other users can write" in caplog.text


@posix
def test_a_folder_of_another_user_is_not_used(path, cache, monkeypatch):
    assert compiles(path)
    monkeypatch.setattr(os, "getuid", lambda: 4242)
    assert compiles(path)


def test_what_was_used_longest_ago_is_evicted(path, cache, monkeypatch):
    models = {scale: saved(path.with_name(f"{scale}.onnx"), scale * W) for scale in (1, 2, 3)}
    assert compiles(models[1])
    one, code = (sum(each.size for each in folder.files(cache, name)) for name in ("plans", "code"))
    monkeypatch.setenv("SPLICE_CACHE_LIMIT", str(code + 2 * one + 1000))
    (stranger := cache / "plans" / "notes.txt").write_text("mine")
    assert compiles(models[2], 2 * W)
    for each in folder.files(cache, "plans"):
        os.utime(each.path, (0, 0))
    assert not compiles(models[1])
    assert compiles(models[3], 3 * W)
    assert sum(each.size for each in folder.files(cache, "plans", "code")) <= folder.size_limit()
    assert [compiles(models[scale], scale * W) for scale in (1, 3, 2)] == [False, False, True]
    assert stranger.read_text() == "mine"


def test_a_model_beyond_the_limit_evicts_nothing(path, cache, monkeypatch):
    small = saved(path.with_name("small.onnx"), W[:, :1])
    assert compiles(small, W[:, :1])
    monkeypatch.setenv("SPLICE_CACHE_LIMIT", str(W.nbytes))
    assert compiles(path) and compiles(path) and not compiles(small, W[:, :1])


@pytest.mark.parametrize(
    ("text", "size"), [("1024", 1024), (" 2g ", 2 << 30), ("1.5 GiB", 3 << 29), ("500MB", 500 << 20)]
)
def test_the_limit_as_people_write_it(monkeypatch, text, size):
    monkeypatch.setenv("SPLICE_CACHE_LIMIT", text)
    assert folder.size_limit() == size


@pytest.mark.parametrize("text", ["lots", "-1", "1,5G"])
def test_a_limit_that_is_no_size(path, monkeypatch, text):
    monkeypatch.setenv("SPLICE_CACHE_LIMIT", text)
    with pytest.raises(InvalidArgument, match=r"SPLICE_CACHE_LIMIT is .* Give a size"):
        session(path)


@pytest.mark.parametrize(
    "script",
    [
        "answer()",
        "session = splice.InferenceSession(sys.argv[1])",
        "import threading; threading.Thread(target=lambda: (threading.main_thread().join(), answer())).start()",
        pytest.param("import multiprocessing as m; m.get_context('fork').Process(target=answer).start()", marks=posix),
    ],
    ids=["a dropped session", "an open one that never ran", "a late thread", "a forked worker"],
)
def test_writing_is_finished_at_a_normal_exit(path, script):
    assert words(process(path, script)) in ([], [SUM, "compiled"])
    assert not compiles(path)


@posix
@pytest.mark.parametrize("file", ["weights", "plan"])
def test_a_kill_during_a_write(path, cache, file):
    script = f"""
import pathlib, signal
replace = pathlib.Path.replace
def killed(draft, target):
    if target.suffix == ".{file}":
        os.truncate(draft, 100)
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(draft, target)
pathlib.Path.replace = killed
answer()
"""
    running = process(path, script)
    words(running)
    assert running.returncode == -signal.SIGKILL
    (left,) = cache.glob("plans/.*.part")
    os.utime(left, (0, 0))
    assert [compiles(path), compiles(path)] == [True, False]
    assert not left.exists()


@posix
def test_a_write_that_the_system_cuts_off(path, cache):
    script = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)); answer()"
    assert words(process(path, script)) == [SUM, "compiled"]
    assert os.listdir(cache / "plans") == []


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_full_disk(path, cache, monkeypatch, caplog, when):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        if when == "before":
            usage = shutil.disk_usage(path.parent)
            patch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=W.nbytes))
        else:
            patch.setattr(Path, "replace", full)
        assert compiles(path)
    assert os.listdir(cache / "plans") == [] and not caplog.text
    assert [compiles(path), compiles(path)] == [True, False]


def test_eight_processes_that_start_at_once(path, cache):
    for expected in ({"compiled", "loaded"}, {"loaded"}):
        results = list(map(words, [process(path) for _ in range(8)]))
        assert all(len(each) == 2 and each[0] == SUM and each[1] in expected for each in results), results
        assert sorted(each.suffix for each in (cache / "plans").iterdir()) == [".plan", ".weights"]


@pytest.mark.skipif(not cpu.IS_X86_LINUX, reason="It reads /proc, and only there is LLVM left out.")
def test_large_weights_are_mapped_and_llvm_is_not_loaded(cache):
    path = saved(cache.parent / "large.onnx", normal(200, 6000))
    session(path).close()
    script = """
session = splice.InferenceSession(sys.argv[1])
session.run(None, {"x": np.ones((3, 200), np.float32)})
maps = open("/proc/self/maps").read()
print(*[line.split()[1] for line in maps.splitlines() if line.endswith(".weights")], "libllvmlite" in maps)
"""
    assert words(process(path, script)) == ["r--s", "False"]
