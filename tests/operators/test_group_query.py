"""GroupQueryAttention's kinds of cache and its further inputs, against onnxruntime."""

import numpy as np
import pytest

from splice import OrtValue
from splice.errors import InvalidArgument
from support.contrib import call, int32, octets
from support.models import PROVIDERS, alone, assert_close, graph, normal, oracle, placement, session

HEADS, KV_HEADS, SIZE = 4, 2, 16
ANGLES = {"cos": np.cos(normal(40, SIZE // 2)), "sin": np.sin(normal(40, SIZE // 2))}
INPUTS = ["q", "k", "v", "past_k", "past_v", "last", "total", "cos", "sin", "positions", "bias", "sinks"]
INPUTS += ["k_scale", "v_scale", "q_norm", "k_norm", "counts"]


def step(count, lengths, room, **more):
    """The feeds of `count` new tokens, after which the sequences have these lengths."""
    batch, total = len(lengths), max(lengths)
    feeds = {"q": normal(batch, count, HEADS * SIZE, seed=total)}
    feeds |= {name: normal(batch, count, KV_HEADS * SIZE, seed=total + i) for i, name in enumerate("kv")}
    feeds |= {name: normal(batch, KV_HEADS, room, SIZE, seed=i) for i, name in enumerate(["past_k", "past_v"])}
    return feeds | {"last": int32(*lengths) - 1, "total": np.array(total, np.int32)} | more


def node_of(settings, feeds, outputs="y, next_k, next_v"):
    """A model with open sizes. Its node takes the inputs that the feeds have."""
    names = [name if name in feeds else '""' for name in INPUTS]
    while names[-1] == '""':
        names.pop()
    settings = f"num_heads = {HEADS}, kv_num_heads = {KV_HEADS}, do_rotary = {int('cos' in feeds)}, {settings}"
    body = f"{outputs} = com.microsoft.GroupQueryAttention<{settings}>({', '.join(names)})"
    return graph(body, feeds, outputs.replace(",", ""), dynamic=True)


def assert_as_onnxruntime(provider, settings, feeds, **details):
    data = node_of(settings, feeds, **details)
    assert_close(alone(data, provider).run(None, feeds), oracle(data, feeds))


STEPS = {"prompt": (5, [5, 5], 0), "padded prompt": (5, [5, 3], 0), "token": (1, [5, 3], 4), "chunk": (3, [7], 4)}


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("kind", STEPS)
def test_without_causality_a_query_sees_its_whole_sequence(provider, kind):
    assert_as_onnxruntime(provider, "causal = 0", step(*STEPS[kind], **ANGLES))


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("kind", STEPS)
@pytest.mark.parametrize("settings", ["softcap = 1.5", "local_window_size = 2"])
def test_a_bias_in_each_kind_of_step(provider, kind, settings):
    count, lengths, room = STEPS[kind]
    assert_as_onnxruntime(provider, settings, step(count, lengths, room, bias=normal(1, HEADS, count, max(lengths))))


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("filler", [-1e9, np.finfo(np.float32).min])
@pytest.mark.parametrize(("count", "room"), [(5, 0), (1, 4)])
def test_left_padding_as_a_bias_and_positions(provider, filler, count, room):
    real = np.array([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]])
    bias = np.where(real[:, None, None], np.zeros((2, 1, count, 5), np.float32), np.float32(filler))
    positions = (real.cumsum(1) - 1).clip(0)[:, -count:]
    feeds = step(count, [5, 5], room, bias=bias, positions=positions, **ANGLES)
    data = node_of("scale = 0.2", feeds)
    got, want = alone(data, provider).run(None, feeds), oracle(data, feeds)
    assert_close(*([y[real[:, -count:] > 0], k, v] for y, k, v in (got, want)))
    assert np.isfinite(got[0]).all()  # Rows of padding mean nothing, but a NaN there would spread.


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_bias_for_more_queries_than_there_are_is_refused(provider):
    feeds = step(1, [5], 4, bias=normal(1, 1, 3, 5))
    with pytest.raises(InvalidArgument, match="GroupQueryAttention"):
        alone(node_of("causal = 1", feeds), provider).run(None, feeds)


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("position", [-1, 40])
def test_a_position_outside_the_tables_is_refused(provider, position):
    feeds = step(1, [5, 3], 4, positions=np.array([[4], [position]]), **ANGLES)
    data = node_of("causal = 1", feeds)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        oracle(data, feeds)
    with pytest.raises(InvalidArgument):
        alone(data, provider).run(None, feeds)


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("interleaved", [0, 1])
def test_narrow_tables_turn_a_part_of_each_head(provider, interleaved):
    feeds = step(1, [5, 3], 4, **ANGLES)
    feeds |= {name: np.concatenate([feeds[name], -feeds[name]], -1) for name in INPUTS[:5]}
    assert_as_onnxruntime(provider, f"rotary_interleaved = {interleaved}", feeds)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_tables_wider_than_a_head_are_refused(provider):
    feeds = step(1, [5, 3], 4, cos=normal(9, SIZE), sin=normal(9, SIZE))
    data = node_of("causal = 1", feeds)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        oracle(data, feeds)
    with pytest.raises(InvalidArgument, match="a head has only 16 values"):
        alone(data, provider).run(None, feeds)


def assert_rolled_alike(got, want, lengths, window=3):
    """Compare the results, and the rows of the caches that hold a key. onnxruntime does not define the others."""
    room = want[1].shape[2]
    for row, held in enumerate(lengths):
        while held > room:
            held -= room - window + 1
        assert_close(*([y[row], k[row, :, :held], v[row, :, :held]] for y, k, v in (got, want)))


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("room", [3, 5])
@pytest.mark.parametrize(("prompt", "counts"), [([2], [1, 1, 4, 1, 7, 1]), ([9, 9], [1] * 4)], ids=str)
def test_a_rolling_cache_over_many_steps(provider, room, prompt, counts):
    lengths, past = np.array(prompt), {}
    example = step(1, prompt, room, bias=normal(1, 1, 1, 1), **ANGLES)
    data = node_of("local_window_size = 3, sliding_window_cache = 1", example)
    opened = alone(data, provider)
    for i, count in enumerate([max(prompt), *counts]):
        lengths = lengths + count if i else lengths
        feeds = step(count, lengths, room, bias=normal(1, HEADS, count, lengths.max()), **ANGLES) | past
        got = opened.run(None, feeds)
        assert_rolled_alike(got, oracle(data, feeds), lengths)
        past = {"past_k": got[1], "past_v": got[2]}


@pytest.mark.parametrize("provider", PROVIDERS)
def test_each_sequence_of_a_rolling_cache_drops_its_own_keys(provider):
    lengths = [2, 5, 6, 13]
    feeds = step(1, lengths, 5, **ANGLES)
    data = node_of("local_window_size = 3, sliding_window_cache = 1", feeds)
    assert_rolled_alike(alone(data, provider).run(None, feeds), oracle(data, feeds), lengths)


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("sliding_window_cache = 1", "positive local_window_size"),
        ("sliding_window_cache = 1, local_window_size = 5", "at least the window's 5"),
        ("causal = 0, local_window_size = 2", "no local_window_size"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(provider, settings, message):
    feeds = step(1, [5, 3], 4)
    data = node_of(settings, feeds)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        oracle(data, feeds)
    with pytest.raises(InvalidArgument, match=message):
        alone(data, provider).run(None, feeds)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_one_buffer_is_both_past_and_present(provider):
    """onnxruntime gets a cache that grows, so that its answers owe nothing to the rows that are not yet written."""
    first = step(4, [4, 4], 9, **ANGLES)
    data = node_of("causal = 1", first)
    opened, past = alone(data, provider), {name: first[name][:, :, :0] for name in ("past_k", "past_v")}
    buffers = {name: OrtValue.ortvalue_from_numpy(first[name].copy()) for name in past}
    for count, length in [(4, 4), (1, 5), (1, 6)]:
        feeds, binding = step(count, [length] * 2, 0, **ANGLES), opened.io_binding()
        binding.bind_output("y")
        for name in feeds.keys() - buffers:
            binding.bind_cpu_input(name, feeds[name])
        for name, buffer in buffers.items():
            binding.bind_ortvalue_input(name, buffer)
            binding.bind_ortvalue_output(name.replace("past", "next"), buffer)
        opened.run_with_iobinding(binding)
        y, past["past_k"], past["past_v"] = oracle(data, feeds | past)
        got = [binding.get_outputs()[0].numpy(), *(buffer.numpy()[:, :, :length] for buffer in buffers.values())]
        assert_close(got, [y, *past.values()])


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("kind", STEPS)
@pytest.mark.parametrize(
    ("settings", "epsilons"), [("qk_norm_epsilon = 0.5", (0.5, 0.5)), ("k_norm_epsilon = 0.25", (1e-6, 0.25))]
)
def test_normalised_queries_and_keys_are_like_a_norm_before_the_node(provider, kind, settings, epsilons):
    """onnxruntime takes these inputs only on a GPU."""
    feeds, norms = step(*STEPS[kind], **ANGLES), {"q_norm": normal(SIZE), "k_norm": normal(SIZE, seed=1)}
    normalised = {}
    for name, epsilon in zip("qk", epsilons, strict=True):
        node = f"SimplifiedLayerNormalization<epsilon = {epsilon}>"
        (y,) = oracle(*call(node, feeds[name].reshape(-1, SIZE), norms[f"{name}_norm"], domain=""))
        normalised[name] = y.reshape(feeds[name].shape)
    got = alone(node_of(settings, feeds | norms), provider).run(None, feeds | norms)
    assert_close(got, oracle(node_of(settings, feeds), feeds | normalised))


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("settings", ["causal = 0", "local_window_size = 2"])
@pytest.mark.parametrize(("count", "lengths"), [(1, [6, 4]), (2, [6]), (6, [6])], ids=str)
def test_a_layer_without_keys_of_its_own_reads_anothers_cache(provider, settings, count, lengths):
    feeds = step(count, lengths, 6, **ANGLES)
    feeds |= {name: feeds[name][:, :0] for name in "kv"}
    assert_as_onnxruntime(provider, settings, feeds, outputs="y")


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize(("count", "lengths"), [(1, [7, 4]), (3, [6, 2])], ids=["too long", "too short"])
def test_a_length_that_anothers_cache_cannot_have_is_refused(provider, count, lengths):
    feeds = step(count, lengths, 6)
    feeds |= {name: feeds[name][:, :0] for name in "kv"}
    with pytest.raises(InvalidArgument):
        alone(node_of("causal = 1", feeds, outputs="y"), provider).run(None, feeds)


@pytest.mark.parametrize("kind", ["prompt", "token", "chunk"])
@pytest.mark.parametrize("which", [1, 2])
def test_the_scores_before_and_after_the_softmax(kind, which):
    assert_as_onnxruntime("numpy", f"qk_output = {which}", step(*STEPS[kind]), outputs="y, next_k, next_v, scores")


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("mode", "shape"), [("PER_TENSOR", (1,)), ("PER_CHANNEL", (1, KV_HEADS, 1, SIZE))])
def test_a_quantised_cache(bits, mode, shape):
    scale = (1 + np.abs(normal(*shape))) / 2 ** (bits - 2)
    past = octets(2, 2, KV_HEADS, 4, SIZE * bits // 8, dtype=np.int8 if bits == 8 else np.uint8)
    feeds = step(1, [5, 5], 4, past_k=past[0], past_v=past[1], k_scale=scale, v_scale=scale / 2)
    settings = f'k_quant_type = "{mode}", v_quant_type = "{mode}", kv_cache_bit_width = {bits}'
    assert_as_onnxruntime("numpy", settings, feeds)


def test_chunks_that_are_padded_on_the_right():
    lengths, counts = [6, 3, 2], [3, 1, 0]
    feeds = step(3, lengths, 9, counts=int32(*counts), **ANGLES)
    data = node_of("causal = 1", feeds)
    got, want = alone(data, "numpy").run(None, feeds), oracle(data, feeds)
    for row, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        assert_close(*([y[row, :count], k[row, :, :length], v[row, :, :length]] for y, k, v in (got, want)))


@pytest.mark.parametrize("provider", ["fused", "torch"])
def test_a_form_that_a_provider_lacks_is_left_to_numpy(provider):
    feeds = step(1, [5, 3], 5, counts=int32(1, 1))
    assert placement(session(node_of("causal = 1", feeds), provider)) == [("numpy", ["GroupQueryAttention"])]


def test_sparse_attention_is_like_a_bias_that_hides_the_other_blocks():
    """onnxruntime's own kernel runs only with its past bound as its present."""
    layouts = np.array([[[1, 0, 0], [0, 1, 0], [1, 0, 1]], [[1, 0, 0], [1, 1, 0], [0, 0, 1]]])
    starts = np.int32([[0, *layout.sum(1).cumsum()] for layout in layouts])
    columns = np.int32([layout.nonzero()[1] for layout in layouts])
    shown = np.tile(layouts, (2, 1, 1)).repeat(2, 1).repeat(2, 2)
    feeds = step(6, [6], 6, **ANGLES)
    inputs = *(feeds[name] for name in INPUTS[:5]), starts, columns, feeds["total"], int32(6), *ANGLES.values()
    node = "SparseAttention<num_heads = 4, kv_num_heads = 2, sparse_block_size = 2, do_rotary = 1>"
    data, fed = call(node, *inputs, outputs="y, k, v")
    feeds["bias"] = np.float32(np.where(shown, 0, -1e9))[None]
    assert_close(alone(data, "numpy").run(None, fed), oracle(node_of("causal = 1", feeds), feeds))
