"""Ctrl-C at each place where Python delivers it: on entering a function, and after a call of a C function."""

import itertools
import sys
import threading

import numpy as np
import pytest
import torch
from threadpoolctl import ThreadpoolController

import splice
from support.models import PROVIDERS, graph, normal

FEEDS = {"x": normal(64, 128)}
WEIGHTS = normal(128, 128)
MODEL = graph("y = MatMul(x, w)", FEEDS, w=WEIGHTS)
BLAS = ThreadpoolController().select(user_api="blas")


def interrupt(place, work, *arguments):
    """Call `work`, with Ctrl-C at that place. Returns the KeyboardInterrupt, or None if the work ended before."""
    places = itertools.count()

    def watch(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__ and next(places) == place:
            raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        work(*arguments)
    except KeyboardInterrupt as error:
        return error  # The caller keeps it and its frames, as a notebook does.
    finally:
        sys.setprofile(None)


def on_another_thread(work):
    results = []
    thread = threading.Thread(target=lambda: results.append(work()), daemon=True)
    thread.start()
    thread.join(60)
    assert results, "It hangs, or failed."
    return results[0]


def settings():
    """What a run changes for a while."""
    blas = [library.num_threads for library in BLAS.lib_controllers]
    precision = torch.backends.mkldnn.matmul.fp32_precision
    return blas, np.geterr(), torch.get_num_threads(), torch.is_inference_mode_enabled(), precision


class Closable:
    """A provider that is not reentrant, and notes that it was closed."""

    closed = False

    def claim(self, free, ctx):
        return [splice.Claim([node]) for node in free]

    def compile(self, partition, ctx):
        return lambda inputs: [inputs[0] @ inputs[1]]

    def close(self):
        self.closed = True


@pytest.mark.parametrize("provider", [*PROVIDERS, "closable"])
def test_a_run_that_is_interrupted_anywhere_leaves_nothing_behind(provider, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn.matmul, "fp32_precision", "bf16")
    closable = Closable()
    spec = splice.ProviderSpec("closable", 1, lambda: closable)
    options = splice.SessionOptions(intra_op_num_threads=2 if provider == "fused" else 1)
    opened = splice.InferenceSession(MODEL, options, [spec] if provider == "closable" else [provider, spec])
    (want,), before = opened.run(None, FEEDS), settings()
    np.testing.assert_allclose(want, FEEDS["x"] @ WEIGHTS, atol=1e-4)
    for place in itertools.count():
        run_options = splice.RunOptions()
        caught = interrupt(place, opened.run, None, FEEDS, run_options)
        run_options.terminate = True
        assert settings() == before, place
        np.testing.assert_array_equal(on_another_thread(lambda: opened.run(None, FEEDS))[0], want)
        np.testing.assert_array_equal(opened.run(None, FEEDS)[0], want)
        if not caught:
            break
    assert place > 20
    on_another_thread(opened.close)
    assert closable.closed


def test_a_close_that_is_interrupted_anywhere_can_be_repeated():
    for place in itertools.count():
        opened = splice.InferenceSession(MODEL, splice.SessionOptions(intra_op_num_threads=2))
        opened.run(None, FEEDS)
        caught = interrupt(place, opened.close)
        on_another_thread(opened.close)
        with pytest.raises(splice.errors.SessionClosed):
            opened.run(None, FEEDS)
        if not caught:
            break
    assert place > 10
