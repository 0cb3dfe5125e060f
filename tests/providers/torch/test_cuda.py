import numpy as np
import pytest
import torch

import splice
import splice.testing
from splice import errors
from support.models import alone, assert_close, graph, ints, normal, session
from support.torch_devices import DECODER, decode

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def cuda(data, **options):
    return alone(data, ("torch", {"device": "cuda", **options}))


def test_it_conforms(tmp_path):
    assert splice.testing.conform("torch", options={"device": "cuda"}, failures=tmp_path).passed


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


def test_cuda_graphs_replay_on_new_values():
    opened, reference = cuda(DECODER, cuda_graphs=True), session(DECODER, "numpy")
    for i in range(5):
        feeds = {"tokens": ints(i, 9)[None], "past": normal(1, 2, 3, 4, seed=i)}
        assert_close(opened.run(None, feeds), reference.run(None, feeds))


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
