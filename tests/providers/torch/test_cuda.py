import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from splice import errors
from support.models import alone, assert_close, graph, ints, normal, session
from support.torch_devices import DECODER, decode

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def cuda(data, **options):
    return alone(data, ("torch", {"device": "cuda", **options}))


def test_a_decoders_cache_stays_on_the_gpu():
    got, cache = decode(cuda(DECODER), "cuda")
    assert cache.device_name() == "cuda" and torch.from_dlpack(cache).is_cuda
    assert_close(got, decode(session(DECODER, "numpy"), "cpu")[0])


def test_a_bound_run_does_not_synchronise():
    opened = cuda(DECODER)
    binding = opened.io_binding()
    binding.bind_cpu_input("tokens", ints(1, 2)[None])
    binding.bind_cpu_input("past", torch.zeros(1, 2, 3, 4, device="cuda"))
    binding.bind_output("logits", "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        opened.run_with_iobinding(binding)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert binding.get_outputs()[0].shape() == [1, 2, 10]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_threads_share_cuda_graphs():
    """Each thread has a stream, and lags on it by another amount. They record graphs while others replay theirs."""
    data = graph(
        "a = MatMul(x, w) b = Tanh(a) y = MatMul(b, w)", {"x": normal(1, 512)}, dynamic=True, w=normal(512, 512)
    )
    sessions, reference = [cuda(data, cuda_graphs=True) for _ in range(2)], session(data, "numpy")

    def work(thread):
        xs = [normal(rows, 512, seed=thread) / 20 for rows in (1, 64, 256)]
        with torch.cuda.stream(torch.cuda.Stream()):
            on_gpu, results = [torch.from_numpy(x).cuda() for x in xs], []
            for i in range(60):
                torch.cuda._sleep(100_000 * thread)
                results.append(sessions[i % 2].run(None, {"x": on_gpu[i % 3]}))
        wanted = [reference.run(None, {"x": x}) for x in xs]
        for i, got in enumerate(results):
            assert_close(got, wanted[i % 3])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_after_a_spoilt_capture_the_session_and_torch_go_on(monkeypatch):
    feeds = {"x": normal(2, 3)}
    data, relu = graph("y = Relu(x)", feeds), torch.Tensor.relu
    want = [np.maximum(feeds["x"], 0)]
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "relu", lambda x: relu(x) + 0 * x.sum().item())  # A capture cannot wait.
        opened = cuda(data, cuda_graphs=True)
        with pytest.warns(RuntimeWarning, match="cannot be recorded"):
            for _ in range(3):
                assert_close(opened.run(None, feeds), want)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.randn(3, device="cuda").isfinite().all()
    torch.cuda.empty_cache()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        other = cuda(data, cuda_graphs=True)
        for _ in range(3):
            assert_close(other.run(None, feeds), want)


def test_a_repeated_shape_is_one_launch():
    feeds = {"x": normal(8, 64)}
    opened = cuda(graph("a = MatMul(x, w) b = Tanh(a) y = MatMul(b, w)", feeds, w=normal(64, 64)), cuda_graphs=True)
    for _ in range(2):
        opened.run(None, feeds)
    with torch.profiler.profile() as profile:
        opened.run(None, feeds)
    assert [each.name for each in profile.events() if "Launch" in each.name] == ["cudaGraphLaunch"]


@pytest.mark.parametrize(("operator", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_cudnn_finds_recurrent_weights_in_one_block(operator, gates):
    feeds = {"x": normal(5, 2, 8)}
    reset = ", linear_before_reset = 1" * (operator == "GRU")
    weights = {"w": normal(2, 4 * gates, 8), "r": normal(2, 4 * gates, 4), "b": normal(2, 8 * gates)}
    data = graph(f'y = {operator}<hidden_size = 4, direction = "bidirectional"{reset}>(x, w, r, b)', feeds, **weights)
    opened = cuda(data, cuda_graphs=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # cuDNN's operator warns whenever it has to gather them.
        for _ in range(3):
            assert_close(opened.run(None, feeds), session(data, "numpy").run(None, feeds), 2e-5)


def test_tf32_is_off_unless_asked_for():
    feeds = {"x": normal(4, 64, 32, 32)}
    data = graph("y = Conv(x, w)", feeds, w=normal(64, 64, 3, 3))
    before = torch.backends.cudnn.conv.fp32_precision
    want = session(data, "numpy").run(None, feeds)
    assert_close(cuda(data).run(None, feeds), want, 2e-5)
    assert_close(cuda(data, allow_tf32=True).run(None, feeds), want, 1e-2)
    assert torch.backends.cudnn.conv.fp32_precision == before


def test_the_session_survives_a_bad_index_and_running_out_of_memory():
    feeds = {"s": ints(3), "i": ints(2)}
    opened = cuda(graph("c = ConstantOfShape(s) y = Gather(c, i)", feeds))
    with pytest.raises(errors.InvalidArgument, match="out of range"):
        opened.run(None, {**feeds, "i": ints(3)})
    with pytest.raises(errors.OutOfMemory):
        opened.run(None, {**feeds, "s": ints(2**40)})
    assert opened.run(None, feeds)[0].tolist() == [0]


def test_memory_is_bound_by_its_address():
    x, y = torch.tensor([-1.0, 2.0], device="cuda"), torch.empty(2, device="cuda")
    opened = cuda(graph("y = Relu(x)", {"x": normal(2)}))
    binding = opened.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, [2], x.data_ptr())
    binding.bind_output("y", "cuda", 0, np.float32, [2], y.data_ptr())
    opened.run_with_iobinding(binding)
    assert y.tolist() == [0, 2]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is one GPU")
def test_two_gpus_share_a_model():
    feeds = {"x": normal(4, 8)}
    data = graph("[one] a = MatMul(x, w) [two] y = MatMul(a, w)", feeds, w=normal(8, 8))
    opened = session(data, ("torch", {"device": "cuda:0", "nodes": ["one"]}), ("torch", {"device": "cuda:1"}))
    assert [each["device"] for each in opened.explain().to_dict()["partitions"]] == ["cuda:0", "cuda:1"]
    assert_close(opened.run(None, feeds), session(data, "numpy").run(None, feeds))
