import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import splice
from splice import errors
from splice_torch.memory import from_array
from support.models import alone, assert_close, graph, ints, normal, oracle, session

FEEDS = {"x": normal(2, 3)}
RELU = graph("y = Relu(x)", FEEDS)


def on_torch(data, **settings):
    return alone(data, "torch", **settings)


def program(opened):
    return opened._opened.engine.plan.kernels[0]._program


def test_torch_is_imported_only_when_asked_for_and_its_absence_is_explained():
    script = f"""
import sys, splice
splice.InferenceSession({RELU!r})
assert "torch" not in sys.modules
sys.modules["torch"] = None
splice.InferenceSession({RELU!r}, providers=["torch"])"""
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "ProviderUnavailable: Provider 'torch' needs PyTorch" in errors and "extra [torch]" in errors


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_is_an_error():
    with pytest.raises(errors.ProviderUnavailable, match=r"'cuda:1' needs a (CUDA build|GPU).*device='cpu'"):
        session(RELU, ("torch", {"device": "cuda:1"}))
    with pytest.raises(errors.ProviderUnavailable):
        splice.OrtValue.ortvalue_from_numpy(FEEDS["x"], "cuda")


def test_an_unknown_device_is_refused():
    with pytest.raises(errors.InvalidArgument, match="'cuda:N', but got 'gpu'"):
        session(RELU, ("torch", {"device": "gpu"}))


def test_a_kernel_has_the_sessions_settings_and_the_program_keeps_its_own(monkeypatch):
    def settings():
        return torch.get_num_threads(), torch.backends.mkldnn.matmul.fp32_precision, torch.is_autocast_enabled("cpu")

    seen, count = [], torch.get_num_threads()
    with ThreadPoolExecutor(1) as other:

        def noting_settings(x):
            seen.extend([settings(), other.submit(settings).result()])
            return x

        monkeypatch.setattr(torch.Tensor, "relu", noting_settings)
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"
        try:
            with torch.autocast("cpu"):
                on_torch(RELU, intra_op_num_threads=count + 1).run(None, FEEDS)
                assert settings() == (count, "bf16", True)
        finally:
            torch.backends.mkldnn.matmul.fp32_precision = "none"
    assert seen[0] == (count + 1, "ieee", False)
    assert seen[1][0] == count


ATTENTION = "s = MatMul(q, k) d = Div(s, two) m = Add(d, mask) p = Softmax(m)"


@pytest.mark.parametrize("ending", ["y = MatMul(p, v)", "n = IsNaN(p) z = Where(n, zero, p) y = MatMul(z, v)"])
@pytest.mark.parametrize("poisoned", [None, "q", "k", "v"])
def test_written_out_attention_is_one_call_with_the_same_nans(ending, poisoned):
    feeds = {"q": normal(2, 3, 5, 8), "k": normal(2, 3, 8, 7), "v": normal(2, 3, 7, 8), "mask": normal(2, 1, 5, 7)}
    feeds["mask"][0, 0, 1], feeds["mask"][1, 0, 2] = -np.inf, np.finfo(np.float32).min
    if poisoned:
        feeds[poisoned][1, 2, 3, 4] = np.nan
    data = graph(f"{ATTENTION} {ending}", feeds, two=np.float32(2), zero=np.float32(0))
    opened = on_torch(data)
    assert len(program(opened).steps) == 2  # The first prepares the mask.
    assert_close(opened.run(None, feeds), session(data, "numpy").run(None, feeds))


def test_attention_whose_weights_are_an_output_stays_apart():
    feeds = {"q": normal(1, 2, 5, 8), "k": normal(1, 2, 8, 7), "v": normal(1, 2, 7, 8), "mask": normal(7)}
    data = graph(f"{ATTENTION} y = MatMul(p, v)", feeds, "y p", two=np.float32(2))
    assert_close(on_torch(data).run(None, feeds), oracle(data, feeds))


def test_a_program_can_be_differentiated():
    feeds = {"x": normal(1, 2, 5, 5), "w": normal(3, 2, 2, 2), "i": ints(-1, 0)}
    body = "c = Conv<pads = [1, 0, 0, 0]>(x, w) g = Gather<axis = 1>(c, i) s = LogSoftmax(g) y = Gelu(s)"
    function = program(on_torch(graph(body, feeds, opset=20)))
    x, w = (from_array(feeds[name]).double().requires_grad_() for name in "xw")
    assert torch.autograd.gradcheck(lambda x, w: function([x, w, from_array(feeds["i"])])[0], (x, w))


def test_a_bad_shape_names_the_node():
    opened = on_torch(graph("[sum] y = Add(x, z)", {**FEEDS, "z": FEEDS["x"]}, dynamic=True))
    with pytest.raises(errors.InvalidArgument, match="Cannot run node 'sum'"):
        opened.run(None, {**FEEDS, "z": normal(2, 4)})


def test_the_lowest_integer_divided_by_minus_one_does_not_trap():
    feeds = {"a": ints(-(2**63), 7), "b": ints(-1, -2)}
    results = on_torch(graph("y = Div(a, b) z = Mod(a, b)", feeds, "y z")).run(None, feeds)
    assert [each.tolist() for each in results] == [[-(2**63), -3], [0, -1]]


def test_asking_for_too_much_memory_is_a_typed_error():
    opened = on_torch(graph("y = ConstantOfShape(s)", {"s": ints(1)}))
    with pytest.raises(errors.OutOfMemory):
        opened.run(None, {"s": ints(2**58)})


def test_an_output_that_is_not_implemented_may_be_named_if_nothing_reads_it():
    feeds = {name: normal(1, 2, 4, 8, seed=seed) for seed, name in enumerate("qkv")}
    data = graph("y, keys, values, scores = Attention(q, k, v)", feeds, opset=23)
    want = oracle(graph("y = Attention(q, k, v)", feeds, opset=23), feeds)
    assert_close(alone(data, "torch").run(None, feeds), want)


def test_as_the_fallback_it_folds_a_node_with_an_unread_output(tmp_path):
    (tmp_path / "plugins.toml").write_text('version = 1\nfallback = "torch"')
    feeds = {"x": normal(2)}
    data = graph("a, unread = Split<num_outputs = 2>(w) y = Add(x, a)", feeds, w=normal(4))
    assert_close(alone(data, "torch", plugins_file=tmp_path / "plugins.toml").run(None, feeds), oracle(data, feeds))


@pytest.mark.skipif(sys.platform != "linux", reason="It calls the C library's fork.")
def test_it_runs_in_a_child_that_c_code_has_forked():
    data = graph("y = Tanh(x)", {"x": normal(1000, 1000)})
    script = f"""import ctypes, os, signal, numpy, splice
options = splice.SessionOptions(intra_op_num_threads=2, allow_fallback=False)
session = splice.InferenceSession({data!r}, options, ["torch"])
feeds = {{"x": numpy.ones((1000, 1000), "f")}}
session.run(None, feeds)
if not (pid := ctypes.PyDLL(None).fork()):
    signal.alarm(30)
    session.run(None, feeds)
    os._exit(0)
print(os.waitpid(pid, 0)[1])"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "0\n"


def test_a_constant_may_be_both_a_size_and_measured():
    feeds = {"x": normal(6)}
    data = graph("y = Reshape(x, c) z = Shape(c)", feeds, "y z", c=ints(2, 3))
    opened = on_torch(data, graph_optimization_level=splice.GraphOptimizationLevel.ORT_DISABLE_ALL)
    assert_close(opened.run(None, feeds), oracle(data, feeds))
