"""The job that times some lines of one model, and checks their answers."""

import gc
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.gpu import engines
from benchmarks.gpu.answers import SEEDS, relative_error, right_answers
from benchmarks.gpu.channel import NOT_RUN, Channel, Result
from benchmarks.gpu.export import answers_path, model_path
from benchmarks.gpu.models import MODELS
from benchmarks.gpu.plan import ERROR_LIMITS, PEER, Line

WARM_UP_SECONDS = 0.04  # The work that paused jobs have queued on the GPU ends meanwhile.
TIMED_SECONDS = 0.1
MIN_WARM_UP_CALLS, MIN_TIMED_CALLS = 2, 5


def measure(channel: Channel, device: str, lines: Sequence[Sequence[Any]]) -> None:
    for line in map(Line._make, lines):
        with channel.step(line.name) as result:
            if line.side == "splice":
                _measure_splice(channel, device, line, result)
            elif line.side == PEER:
                _measure_peer(channel, device, line, result)
            else:
                right = _own_answers(device, line.model, line.batch)
                _time(channel, device, line, engines.pytorch_engine(_module(device, line.model), line), right, result)
        gc.collect()
        torch.cuda.empty_cache()  # Other jobs need the memory.


@cache
def _module(device: str, model: str) -> nn.Module:
    return MODELS[device][model].build().to(device)


@cache
def _own_answers(device: str, model: str, batch: int) -> list[Tensor]:
    """The right answers, for a job that does not wait for the export."""
    return right_answers(MODELS[device][model], _module(device, model), batch, device)


def _measure_splice(channel: Channel, device: str, line: Line, result: Result) -> None:
    right = torch.load(answers_path(channel.folder, line.model, line.batch))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", RuntimeWarning)  # With this the provider says that it has fallen back to eager.
        engine = engines.splice_engine(model_path(channel.folder, line.model), line, device)
        errors = _time(channel, device, line, engine, right, result)
    for message in dict.fromkeys(str(each.message) for each in caught):
        result.fail(f"RuntimeWarning: {message}")
    limit = ERROR_LIMITS[line.precision]
    if misses := [f"{error:.1e} {when}" for when, error in errors.items() if error > limit]:
        result.fail(f"the error is above {limit:.0e}: {', '.join(misses)}")


def _measure_peer(channel: Channel, device: str, line: Line, result: Result) -> None:
    right = torch.load(answers_path(channel.folder, line.model, line.batch))
    try:
        engine = engines.onnxruntime_engine(model_path(channel.folder, line.model), device)
        _time(channel, device, line, engine, right, result)
    except Exception as error:  # What onnxruntime cannot run is no fault of Splice's.
        result.status, result.summary = NOT_RUN, " ".join(f"{type(error).__name__}: {error}".split())


def _time(
    channel: Channel, device: str, line: Line, engine: engines.Engine, right: Sequence[Tensor], result: Result
) -> dict[str, float]:
    """Fill in the latency and the largest error, and return the error of each kind of run."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    feeds, new_feeds = (MODELS[device][line.model].feeds(line.batch, seed, device) for seed in SEEDS)
    wait()
    call = engine(feeds)
    errors = {
        "in the first run": relative_error(call.answer(), right[0]),
        "in the second run": relative_error(call.answer(), right[0]),  # This one records a CUDA graph.
    }
    call.run()
    wait()
    with channel.alone():
        _latencies(call.run, wait, WARM_UP_SECONDS, MIN_WARM_UP_CALLS)
        result.ms = 1e3 * statistics.median(_latencies(call.run, wait, TIMED_SECONDS, MIN_TIMED_CALLS))
    errors["after the timing"] = relative_error(call.answer(), right[0])
    errors["on new values"] = relative_error(engine(new_feeds).answer(), right[1])
    result.error = max(errors.values())
    return errors


def _latencies(run: Callable[[], object], wait: Callable[[], None], seconds: float, min_calls: int) -> list[float]:
    latencies: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(latencies) < min_calls:
        run()
        wait()
        latencies.append(time.perf_counter() - start)
    return latencies
