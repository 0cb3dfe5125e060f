import sys
from pathlib import Path

import numpy as np
import pytest

from splice.errors import InvalidArgument
from splice_fused.generate import cache, jit
from splice_fused.generate.trees import Trees
from splice_fused.native.target import TARGETS
from support.models import assert_close, fused, graph, ints, normal, oracle

FEEDS = {"x": normal(3, 5)}
MODEL = graph("y = Tanh(x)", FEEDS)


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """A function that runs the model as a new process would, and returns how many routines that compiled."""
    monkeypatch.setenv("SPLICE_CACHE_DIR", str(tmp_path))
    compile_routine = jit.object_code

    def run():
        made = []

        def counted(*args):
            made.append(args)
            return compile_routine(*args)

        monkeypatch.setattr(jit, "_names", {})
        monkeypatch.setattr(jit, "object_code", counted)
        assert_close(fused(MODEL, threads=1).run(None, FEEDS), oracle(MODEL, FEEDS))
        return len(made)

    return run


def test_the_second_start_compiles_nothing(compiles):
    assert compiles() > 0
    assert compiles() == 0


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"", lambda data: data[:-1] + b"\xcc"])
def test_a_damaged_entry_is_compiled_again(compiles, tmp_path, damage):
    count = compiles()
    for entry in (tmp_path / "code").iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    assert compiles() == count
    assert compiles() == 0


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such mode bits")
def test_a_folder_that_others_can_write_is_not_trusted(compiles, tmp_path):
    count = compiles()
    assert (tmp_path / "code").stat().st_mode & 0o077 == 0
    (tmp_path / "code").chmod(0o777)
    assert compiles() == count


@pytest.mark.parametrize("folder", ["", str(Path(__file__) / "impossible")])
def test_it_works_without_a_cache(compiles, monkeypatch, folder):
    monkeypatch.setenv("SPLICE_CACHE_DIR", folder)
    assert compiles() == compiles() > 0


def test_an_entry_of_format_1_is_read(tmp_path):
    digest = bytes.fromhex("ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad")  # Of "abc".
    (tmp_path / "code").mkdir(0o700)
    (tmp_path / "code/a.splice-code").write_bytes(b"splice-code-1\n" + digest + b"bc")
    assert cache.read(tmp_path, "a") == b"bc"


def test_every_kind_of_routine_compiles_for_every_target(monkeypatch):
    routines, loaded = {}, jit.loaded

    def noting(wanted, *rest):
        names = loaded(wanted, *rest)
        routines.update((type(routine), routine) for routine in names)
        return names

    monkeypatch.setattr(jit, "loaded", noting)
    body = """a = Conv(x, w)  b = MaxPool<kernel_shape = [2, 2]>(a)  c = Erf(b)  d = MatMul(c, c)  e = Softmax(d)
              y = Gather(e, indices)  shape = Shape(x)  n = Size(x)  r = Range(n, n, n)"""
    feeds = {"x": normal(1, 32, 20, 20)}
    fused(graph(body, feeds, "y shape r", w=normal(32, 32, 3, 3), indices=ints(0, 0)))
    body = """d = Conv<group = 32>(x, taps)  s = MatMul(d, d)  p = Softmax(s)  a = MatMul(p, d)  c = CumSum(a, one)
              g = Sin(c)  r = Reshape(g, rows)  y = LSTM<hidden_size = 18>(r, w, w)  z = ScatterND(r, at, r)"""
    weights = {"taps": normal(32, 1, 3, 3), "w": normal(1, 72, 18), "at": np.arange(32)[:, None]}
    fused(graph(body, feeds, "y z", one=np.int64(1), rows=ints(32, 18, 18), **weights))
    routines[Trees] = Trees()
    assert len(routines) >= 15
    for name, target in TARGETS.items():
        for routine in routines.values():
            machine = int.from_bytes(jit.object_code(routine, target, "routine")[18:20], "little")  # ELF's e_machine.
            assert machine == (183 if name == "neon" else 62)


def test_an_unknown_target_is_refused():
    with pytest.raises(InvalidArgument, match="cannot run the target 'vax'"):
        fused(MODEL, "vax")
