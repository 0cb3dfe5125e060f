"""Ctrl-C at each place where Python delivers it: on entering a function, and after a call of a C function."""

import itertools
import signal
import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch
from threadpoolctl import ThreadpoolController

import splice
from splice_fused.generate import jit
from splice_fused.native import cpu, loader
from support.models import PROVIDERS, alone, assert_close, graph, normal, session
from support.torch_devices import on

FEEDS = {"x": normal(64, 128)}
WEIGHTS = normal(128, 128)
PRODUCT = FEEDS["x"].astype(float).dot(WEIGHTS).astype(np.float32)
MODEL = graph("y = MatMul(x, w)", FEEDS, dynamic=True, w=WEIGHTS)
BLAS = ThreadpoolController().select(user_api="blas")
SAMPLES = 15  # Of the many thousand places that compiling passes.


@pytest.fixture(autouse=True)
def pressing_ctrl_c(monkeypatch):
    """Python reports and drops what a finalizer or a weak reference's callback raises. Only Ctrl-C may end so."""
    dropped = set()
    monkeypatch.setattr(sys, "unraisablehook", lambda report: dropped.add(repr(report.exc_value)))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
    assert dropped <= {"KeyboardInterrupt()"}


@pytest.fixture
def torch_modes():
    """Settings of a user's that the torch provider must change for a run."""
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    with torch.autocast("cpu"):
        yield
    matmul.fp32_precision = before


class CtrlC:
    """Presses Ctrl-C at one place of a call. Only the places in files whose path has `within` in it count."""

    def __init__(self, place, work, within=""):
        self._place, self._within, self.passed, self.error = place, within, 0, None
        sys.setprofile(self._watch)
        try:
            work()
        except KeyboardInterrupt as error:
            self.error = error  # It is kept with its frames, as in a notebook.
        finally:
            sys.setprofile(None)
        self.pressed = self.passed > place

    def _watch(self, frame, event, _):
        file = frame.f_code.co_filename
        if event in ("call", "c_return") and file != __file__ and self._within in file:
            self.passed += 1
            if self.passed == self._place + 1:
                signal.raise_signal(signal.SIGINT)


def on_another_thread(work):
    results = []
    thread = threading.Thread(target=lambda: results.append(work()), daemon=True)
    thread.start()
    thread.join(60)
    assert results, "It hangs, or failed."
    return results[0]


def settings():
    """What a run changes for a while."""
    modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
    threads = [library.num_threads for library in BLAS.lib_controllers], torch.get_num_threads()
    return modes, threads, np.geterr(), torch.backends.mkldnn.matmul.fp32_precision, signal.getsignal(signal.SIGINT)


def assert_works(run):
    assert_close(on_another_thread(run), [PRODUCT])
    assert_close(run(), [PRODUCT])


class Closable:
    """A provider that is not reentrant, and notes that it was closed."""

    closed = False

    def claim(self, free, ctx):
        return [splice.Claim([node]) for node in free]

    def compile(self, partition, ctx):
        return lambda inputs: [inputs[0] @ inputs[1]]

    def close(self):
        self.closed = True


@pytest.mark.parametrize("provider", [*PROVIDERS, "device", "closable"])
def test_a_run_that_is_interrupted_anywhere_leaves_nothing_behind(provider, torch_modes):
    closable = Closable()
    spec = splice.ProviderSpec("closable", 1, lambda: closable)
    first = {"device": [on("cpu:1")], "closable": []}.get(provider, [provider])
    threads = 2 if provider == "fused" else 1
    opened = session(MODEL, *first, spec, intra_op_num_threads=threads, memory_limit=1 << 20)
    run = partial(opened.run, None, FEEDS)
    with torch.autocast("cpu", enabled=provider != "device"):
        run()
        before = settings()
        for place in itertools.count():
            options = splice.RunOptions()
            ctrl_c = CtrlC(place, partial(run, options))
            options.terminate = True
            assert settings() == before, place
            assert_works(run)
            if not ctrl_c.pressed:
                break
    assert place > 20
    on_another_thread(opened.close)
    assert closable.closed


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_run_that_is_interrupted_while_it_compiles_can_be_repeated(provider):
    def first_run():
        data = graph("p = MatMul(x, w) y = Neg(p)", FEEDS, dynamic=True, w=WEIGHTS)
        return partial(alone(data, provider).run, ["p"], FEEDS)

    first_run()()
    places = CtrlC(sys.maxsize, first_run()).passed
    for place in np.random.default_rng(0).integers(places, size=SAMPLES):
        run = first_run()
        _kept = CtrlC(place, run)
        assert_works(run)


def test_ctrl_c_waits_until_llvm_has_finished(monkeypatch):
    opened = alone(MODEL, "fused")
    routine, target = next(iter(jit._names))
    known = dict(loader._loaded)

    def load():
        monkeypatch.setattr(loader, "_loaded", dict(known))
        monkeypatch.setattr(cpu, "IS_X86_LINUX", False)  # So that LLVM links it.
        name = jit._name(routine, target)
        loader._loaded.pop(name)
        loader.load({name: known[name][1]})
        return loader.address(name)

    for place in itertools.count():
        ctrl_c = CtrlC(place, load, within="llvmlite")
        assert on_another_thread(load)
        assert bool(ctrl_c.error) == ctrl_c.pressed
        if not ctrl_c.pressed:
            break
    assert place > 10
    assert_works(partial(opened.run, None, FEEDS))


def test_a_close_that_is_interrupted_anywhere_can_be_repeated():
    for place in itertools.count():
        opened = session(MODEL, intra_op_num_threads=2)
        opened.run(None, FEEDS)
        ctrl_c = CtrlC(place, opened.close)
        on_another_thread(opened.close)
        with pytest.raises(splice.errors.SessionClosed):
            opened.run(None, FEEDS)
        if not ctrl_c.pressed:
            break
    assert place > 10
