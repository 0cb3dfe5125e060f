"""Attention over a long cache, and a cache that is written in place."""

import tracemalloc

import numpy as np
import pytest

import splice
from splice import OrtValue
from splice.errors import InvalidArgument
from support.contrib import int32
from support.models import alone, assert_close, fused, graph, ints, model, normal, oracle, session
from support.targets import RUNNABLE

PRESENTS = {"past_k": "next_k", "past_v": "next_v"}


def step(count, lengths, room, heads=6, kv_heads=2, size=24):
    batch, total = len(lengths), max(lengths)
    feeds = {"q": normal(batch, count, heads * size, seed=total)}
    feeds |= {name: normal(batch, count, kv_heads * size, seed=total + i) for i, name in enumerate("kv")}
    feeds |= {name: normal(batch, kv_heads, room, size, seed=i) for i, name in enumerate(PRESENTS)}
    return feeds | {"last": int32(*lengths) - 1, "total": np.array(total, np.int32)}


def attention(feeds, heads=6, kv_heads=2, more="", outputs="y next_k next_v", settings="", **weights):
    node = f"GroupQueryAttention<num_heads = {heads}, kv_num_heads = {kv_heads}{settings}>"
    node += "(q, k, v, past_k, past_v, last, total)"
    return graph(f"y, next_k, next_v = com.microsoft.{node} {more}", feeds, outputs, dynamic=True, **weights)


def bound(opened, feeds, shared=PRESENTS):
    binding = opened.io_binding()
    for name, array in feeds.items():
        binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(array))
    targets = {output: feeds[name] for name, output in shared.items()}
    for name in (port.name for port in opened.get_outputs()):
        if name in targets:
            binding.bind_ortvalue_output(name, OrtValue.ortvalue_from_numpy(targets[name]))
        else:
            binding.bind_output(name)
    return binding


@pytest.mark.parametrize("target", [None, *RUNNABLE[1:]])
@pytest.mark.parametrize(
    "count, lengths, heads, size",
    [
        (1, [700, 3, 256], (6, 2), 24),
        (2, [513], (3, 3), 72),
        (1, [257], (8, 1), 128),
        (40, [300], (6, 2), 24),
        (70, [70, 9], (4, 2), 8),
    ],
)
def test_long_and_uneven_sequences_are_as_on_onnxruntime(target, count, lengths, heads, size):
    feeds = step(count, lengths, max(lengths) - count, *heads, size)
    data = attention(feeds, *heads)
    got, want = fused(data, target).run(None, feeds), oracle(data, feeds)
    real = np.arange(count) < np.array(lengths)[:, None]
    assert_close([got[0][real], *got[1:]], [want[0][real], *want[1:]])


def test_a_window_may_hide_whole_chunks_and_threads_change_nothing():
    feeds = step(1, [900], 899)
    data = attention(feeds, settings=", local_window_size = 100")
    results = [fused(data, threads=threads).run(None, feeds) for threads in (1, 2)]
    assert_close(results[0], oracle(data, feeds))
    assert_close(*results, tolerance=0)


@pytest.mark.parametrize("provider", ["fused", ("fused", {"guard_pages": True}), "numpy"])
def test_steps_in_one_buffer_equal_those_with_a_growing_cache(provider):
    steps = [step(9, [9], 0), step(1, [10], 9), step(4, [14], 10), step(1, [15], 14), step(1, [16], 15)]
    opened = alone(attention(steps[0]), provider)
    buffers = {name: np.full((1, 2, 16, 24), np.nan, np.float32) for name in PRESENTS}
    binding, pasts = bound(opened, steps[0] | buffers), {name: steps[0][name] for name in PRESENTS}
    for feeds in steps:
        y, *presents = opened.run(None, feeds | pasts)
        pasts = dict(zip(PRESENTS, presents, strict=True))
        for name in feeds.keys() - PRESENTS.keys():
            binding.bind_cpu_input(name, feeds[name])
        opened.run_with_iobinding(binding)
        filled = [buffer[:, :, : feeds["total"]] for buffer in buffers.values()]
        assert_close([binding.get_outputs()[0].numpy(), *filled], [y, *presents], tolerance=0)


def test_a_step_writes_one_position_and_copies_nothing(tmp_path):
    feeds = step(1, [700, 300], 4000)
    data = attention(feeds)
    want = oracle(data, feeds)
    for _ in range(2):  # The second session loads the program.
        own = {name: array.copy() for name, array in feeds.items()}
        own["past_k"][0, :, 700:] = own["past_v"][1, :, 300:] = np.nan
        before = own["past_k"].copy()
        with session(data, cache_dir=tmp_path, enable_cpu_mem_arena=False) as opened:
            opened.run_with_iobinding(binding := bound(opened, own))
            tracemalloc.start()
            opened.run_with_iobinding(binding)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert_close([binding.get_outputs()[0].numpy()], want[:1])
        before[0, :, 699], before[1, :, 299] = want[1][0, :, 699], want[1][1, :, 299]
        np.testing.assert_array_equal(own["past_k"], before)
        assert peak < before.nbytes / 8


@pytest.mark.parametrize("reader", ["z = Neg(past_k)", "z = Identity(past_k)", "z = Unique(past_k)"])
def test_a_past_that_something_else_reads_is_not_overwritten_early(reader):
    feeds = step(1, [5], 5)
    data = attention(feeds, more=reader, outputs="y next_k next_v z")
    want, opened = oracle(data, feeds), session(data)
    opened.run_with_iobinding(binding := bound(opened, feeds))
    assert_close(binding.copy_outputs_to_cpu(), want)


def test_a_feed_that_lies_in_the_cache_is_read_as_it_was():
    feeds = step(1, [5], 5, heads=2)
    feeds["q"] = feeds["past_k"].reshape(-1)[96:144].reshape(1, 1, 48)  # It holds the row that the step writes.
    data = attention(feeds, heads=2)
    want, opened = oracle(data, feeds), session(data)
    opened.run_with_iobinding(binding := bound(opened, feeds))
    assert_close(binding.copy_outputs_to_cpu(), want)


def test_crossed_buffers_get_what_was_bound():
    feeds = step(1, [5], 5)
    data = attention(feeds)
    want, opened = oracle(data, feeds), session(data)
    opened.run_with_iobinding(bound(opened, feeds, {"past_k": "next_v", "past_v": "next_k"}))
    assert_close([feeds["past_v"], feeds["past_k"]], want[1:])


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_a_scatter_into_its_own_input(reduction):
    feeds = {"x": normal(6, 4), "i": np.array([[4], [1]]), "u": normal(2, 4)}
    data = graph(f'y = ScatterND<reduction = "{reduction}">(x, i, u)', feeds)
    want, opened = oracle(data, feeds), session(data)
    opened.run_with_iobinding(bound(opened, feeds, {"x": "y"}))
    assert_close([feeds["x"]], want)


def test_a_binding_follows_new_buffers_and_new_providers():
    feeds = step(1, [5], 5)
    data = attention(feeds)
    want, opened = oracle(data, feeds), session(data)
    opened.run_with_iobinding(binding := bound(opened, {name: array.copy() for name, array in feeds.items()}))
    binding.bind_cpu_input("past_k", apart := feeds["past_k"].copy())
    for providers in (["fused"], ["numpy"]):
        opened.set_providers(providers)
        opened.run_with_iobinding(binding)
        assert_close(binding.copy_outputs_to_cpu(), want)
        np.testing.assert_array_equal(apart, feeds["past_k"])


@pytest.mark.parametrize("provider", ["fused", "numpy"])
@pytest.mark.parametrize("count, length", [(1, 2), (7, 8), (7, -1)])
def test_a_length_that_a_first_prompt_cannot_have_is_refused(provider, count, length):
    feeds = step(count, [count, count], 0) | {"last": int32(count, length) - 1}
    with pytest.raises(InvalidArgument, match="GroupQueryAttention"):
        alone(attention(feeds), provider).run(None, feeds)


def test_a_scalar_may_be_fed_in_the_buffer_of_a_vector():
    feeds = {"x": np.float32([3])}
    opened = session(model("(float x) => (float[1] y) { n = Neg(x) y = Unsqueeze(n, axes) }", axes=ints(0)))
    opened.run_with_iobinding(bound(opened, feeds, {"x": "y"}))
    assert feeds["x"].tolist() == [-3]


def test_a_fed_initializer_counts_beside_an_absent_optional():
    text = "(float[1] x, optional(float[1]) o, float[1] w) => (float[1] y, bool has)"
    opened = session(model(text + "{ y = Add(x, w) has = OptionalHasElement(o) }", w=np.float32([1])))
    feeds = {"x": np.float32([2]), "w": np.float32([5])}
    opened.run_with_iobinding(bound(opened, feeds, {"x": "y"}))
    assert feeds["x"].tolist() == [7]


def test_a_kernel_that_makes_no_offer_gets_the_buffer_read_only():
    class Negator:
        def claim(self, free, ctx):
            return [splice.Claim(free)]

        def compile(self, partition, ctx):
            return lambda inputs: writable.append(inputs[0].flags.writeable) or [-inputs[0]]

    feeds, writable = {"x": np.float32([1, 2])}, []
    opened = session(graph("y = Neg(x)", feeds), splice.ProviderSpec("own", splice.API_VERSION, Negator))
    opened.run_with_iobinding(bound(opened, feeds, {"x": "y"}))
    assert feeds["x"].tolist() == [-1, -2] and writable == [False]


def test_any_providers_kernel_may_offer_to_overwrite():
    class Negator:
        def claim(self, free, ctx):
            return [splice.Claim(free)]

        def compile(self, partition, ctx):
            def kernel(inputs):
                return [-inputs[0]]

            kernel.overwriting = lambda pairs: offered.extend(pairs) or (lambda xs: [np.negative(xs[0], out=xs[0])])
            return kernel

    feeds, offered = {"x": np.float32([1, 2])}, []
    opened = session(graph("y = Neg(x)", feeds), splice.ProviderSpec("own", splice.API_VERSION, Negator))
    opened.run_with_iobinding(bound(opened, feeds, {"x": "y"}))
    assert feeds["x"].tolist() == [-1, -2] and offered == [(0, 0)]


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_earlier_queries_as_in_the_reference(special):
    feeds = step(40, [40], 0)
    feeds["v"][0, 33, 5] = special
    data = attention(feeds)
    got, want = (each.run(["y"], feeds)[0] for each in (fused(data), alone(data, "numpy")))
    assert np.isnan(want[0, 0]).any()
    assert_close([got], [want])


def test_a_run_that_is_handed_over_after_writing_its_rows_is_still_right():
    feeds = step(1, [5], 5)
    data = attention(feeds, more="a = Mul(y, huge) z = Sin(a)", outputs="y next_k next_v z", huge=np.float32(1e12))
    want, opened = oracle(data, feeds), session(data)
    opened.run_with_iobinding(binding := bound(opened, feeds))
    assert "handed" in str(opened.explain())
    assert_close(binding.copy_outputs_to_cpu()[:3], want[:3])
