"""CUDA graphs, on a GPU if there is one, and in any case with a stand-in that repeats the work on the same tensors."""

import threading
from functools import partial
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager

import splice
from splice import errors
from splice.generate import Generator
from splice_torch import capture, kernel, replay
from support.decoders import genai_folder, greedy, optimum_folder, prompt
from support.models import alone, assert_close, graph, ints, normal, session
from support.torch_devices import DECODER, on


class StandIn:
    def __init__(self):
        self._lock = threading.Lock()

    def is_usable(self):
        return True

    def drain(self):
        pass

    def in_turn(self, work, *arguments):
        with self._lock:
            return work(*arguments)

    def record(self, rehearse, work, beside):
        rehearse()
        (outputs, flag), has_run = work(), [True]  # Unlike a capture this runs it, so the first replay does not.

        def again():
            if not has_run:
                with torch.inference_mode():
                    new, new_flag = work()
                for old, each in zip([*outputs, flag], [*new, new_flag], strict=True):
                    if old is not each:
                        old.data.copy_(each)
            has_run.clear()

        return SimpleNamespace(replay=again), (outputs, flag)


@pytest.fixture(params=["cpu:1", *(["cuda:0"] if torch.cuda.is_available() else [])])
def lane(request, monkeypatch):
    """The device, its lane, and a list with an item for each graph that was recorded."""
    made = StandIn() if request.param == "cpu:1" else capture.Lane(torch.device(request.param))
    recorded, record = [], made.record

    def counting(*arguments):
        recorded.append(None)
        return record(*arguments)

    made.record = counting
    monkeypatch.setattr(kernel, "lane_of", lambda device: made)
    return SimpleNamespace(device=request.param, lane=made, recorded=recorded)


def step(i, past=3):
    return {"tokens": ints(i % 10)[None], "past": normal(1, 2, past, 4, seed=i)}


def assert_runs_match(opened, data, runs):
    results, reference = [opened.run(None, feeds) for feeds in runs], session(data, "numpy")
    for feeds, got in zip(runs, results, strict=True):
        assert_close(got, reference.run(None, feeds))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_shapes_that_come_again_are_recorded_and_replayed_on_new_values(lane):
    opened = alone(DECODER, on(lane.device, graphs=True))
    assert_runs_match(opened, DECODER, [step(i, past) for i, past in enumerate([3, 3, 3, 5, 4, 5, 3, 5])])
    assert len(lane.recorded) == 2
    with pytest.raises(errors.InvalidArgument, match="out of range"):
        opened.run(None, {**step(0), "tokens": ints(10)[None]})
    assert_runs_match(opened, DECODER, [step(1)])


def test_more_shapes_than_graphs_are_not_recorded_again_and_again(lane, monkeypatch):
    monkeypatch.setattr(replay, "MAX_GRAPHS", 1)
    assert_runs_match(alone(DECODER, on(lane.device, graphs=True)), DECODER, [step(i, 3 + i % 2) for i in range(60)])
    assert 2 <= len(lane.recorded) <= 6


def test_a_graph_recorded_in_inference_mode_is_replayed_outside_it(lane):
    opened = alone(DECODER, on(lane.device, graphs=True))
    with torch.inference_mode():
        assert_runs_match(opened, DECODER, [step(0), step(1)])
    assert_runs_match(opened, DECODER, [step(2)])
    assert len(lane.recorded) == 1


def test_a_failed_capture_warns_once_and_the_partition_runs_eagerly(lane):
    def failing(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    lane.lane.record = failing
    opened = alone(DECODER, on(lane.device, graphs=True))
    with pytest.warns(RuntimeWarning, match="cannot be recorded.*not permitted") as caught:
        assert_runs_match(opened, DECODER, [step(i) for i in range(5)])
    assert len(caught) == 1


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_bad_feeds_do_not_end_recording(lane):
    feeds = {"x": normal(2, 3), "z": normal(2, 3)}
    data = graph("y = Add(x, z)", feeds, dynamic=True)
    opened = alone(data, on(lane.device, graphs=True))
    for _ in range(3):
        with pytest.raises(errors.InvalidArgument):
            opened.run(None, {**feeds, "z": normal(2, 4)})
    lane.recorded.clear()
    assert_runs_match(opened, data, [feeds] * 3)
    assert len(lane.recorded) == 1


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_what_comes_before_a_size_that_depends_on_data_is_recorded(lane):
    body = "a = MatMul(x, w) r = Relu(a) at = NonZero(r) s = Shape(a) n = Shape(at) y = Concat<axis = 0>(s, n)"
    data = graph(body, {"x": normal(3, 4)}, "y at r", dynamic=True, w=normal(4, 5))
    assert_runs_match(alone(data, on(lane.device, graphs=True)), data, [{"x": normal(3, 4, seed=i)} for i in range(4)])
    assert len(lane.recorded) == 1


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("graphs", [False, True])
def test_a_state_bound_to_its_own_output_is_overwritten_where_it_lies(lane, graphs):
    feeds = {"state": normal(4, 4), "x": normal(4, 4, seed=1)}
    data = graph("before = Transpose(state) a = MatMul(state, x) after = Tanh(a)", feeds, "after before")
    opened, reference = alone(data, on(lane.device, graphs=graphs)), session(data, "numpy")
    device = opened._opened.lineup.members[0].device
    with torch.inference_mode():
        state = splice.OrtValue.ortvalue_from_numpy(feeds["state"].copy(), device)
    binding = opened.io_binding()
    binding.bind_ortvalue_input("state", state)
    binding.bind_ortvalue_output("after", state)
    binding.bind_output("before")
    for i in range(5):
        feeds["x"] = normal(4, 4, seed=i)
        binding.bind_cpu_input("x", feeds["x"])
        opened.run_with_iobinding(binding)
        want = reference.run(None, feeds)
        assert_close([np.array(each) for each in binding.copy_outputs_to_cpu()], want)
        feeds["state"] = want[0]
    assert len(lane.recorded) == graphs


def test_what_follows_a_graph_may_overwrite_its_results_in_inference_mode(lane):
    feeds = {"x": normal(3, 4)}
    data = graph("a = Gemm(x, w) r = RandomUniformLike<low = 1.0, high = 1.0>(x) y = Add(a, r)", feeds, w=normal(4, 4))
    with torch.inference_mode():
        assert_runs_match(alone(data, on(lane.device, graphs=True)), data, [feeds] * 4)


FOLDERS = {"shared": genai_folder, "masked": partial(optimum_folder, masked=True)}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("kind", "precision", "compiled"),
    [*product(FOLDERS, ["float32", "float16", "bfloat16"], [False]), *product(FOLDERS, ["float32"], [True])],
)
def test_a_step_of_generation_is_one_replay_on_the_cache(lane, kind, precision, compiled, tmp_path, monkeypatch):
    folder, replayed, run = FOLDERS[kind](tmp_path), [], replay._Graph.replay

    def generated(**more):
        options = splice.SessionOptions(allow_fallback=False)
        options.append_provider(on(lane.device, precision=precision, **more))
        with Generator(folder, options) as generator:
            replayed.clear()
            return greedy(generator, prompt(9), 8)

    def without_inductor(module, inputs, options):
        return aot_eager(module, inputs)

    monkeypatch.setattr(replay._Graph, "replay", lambda graph, inputs: replayed.append(graph) or run(graph, inputs))
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=without_inductor))
    assert generated() == generated(graphs=True, compile=compiled)
    assert len(replayed) == 6 and all(each is replayed[0] for each in replayed)  # All but the prompt and one step.
    assert sum(isinstance(output, torch.Tensor) for output in replayed[0].outputs) == 1  # The logits.
    assert not any(copied.is_floating_point() for copied in replayed[0].inputs)
