"""`splice bench`: time a model, perhaps beside a peer. They take turns, so that a busy machine slows both alike."""

from __future__ import annotations

import importlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from splice.errors import InvalidArgument
from splice.testing.judge import Tolerance, difference

Run = Callable[[Mapping[str, Any]], list[Any]]

TURN_SECONDS = 0.1
MIN_TURNS = 5
_PAUSE = 0.005  # Between turns, for the other's threads to stop spinning.


def open_peer(name: str, model: str, threads: int) -> Run:
    """A function that runs the model on another runtime.

    The peer is only timed and compared with. No result of Splice's comes from it.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        peer = importlib.import_module(name)
    except ImportError:
        install = "--no-deps openvino" if name == "openvino" else name
        raise InvalidArgument(f"--against {name} needs that package. Run `pip install {install}`.") from None
    try:
        if name == "openvino":
            settings = {
                "INFERENCE_NUM_THREADS": threads,
                "INFERENCE_PRECISION_HINT": "f32",
                "PERFORMANCE_HINT": "LATENCY",
            }
            request = peer.Core().compile_model(model, "CPU", settings).create_infer_request()
            return lambda feeds: list(request.infer(feeds, share_inputs=True).values())
        options = peer.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = peer.InferenceSession(model, options, ["CPUExecutionProvider"])
        return lambda feeds: session.run(None, feeds)
    except Exception as error:
        raise InvalidArgument(f"{name} cannot load the model: {' '.join(str(error).split())[:300]}") from None


def race(engines: Mapping[str, Run], feeds: Mapping[str, Any], seconds: float) -> Iterator[str]:
    """Time the engines by turns, and yield the lines of the report. The first engine is Splice."""
    answers = {}
    for name, run in engines.items():
        try:
            answers[name] = run(feeds)
        except Exception as error:
            problem = " ".join(str(error).split())[:300]
            raise InvalidArgument(f"{name} cannot run these feeds. Set them with --input or --dim. {problem}") from None
    turns: dict[str, list[float]] = {name: [] for name in engines}
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or min(map(len, turns.values())) < MIN_TURNS:
        for name, run in engines.items():
            turns[name].append(_turn(run, feeds))
            time.sleep(_PAUSE)
    (ours, own), *peers = turns.items()
    yield f"Medians of {len(own)} turns each, with their 10th and 90th percentiles:"
    for name, times in turns.items():
        yield f"  {name:12}{_spread(np.multiply(times, 1e3), '.3f', ' ms')}"
    for name, times in peers:
        found = difference(answers[ours], answers[name], Tolerance(slack=100))
        yield f"Splice's speed over {name}'s: {_spread(np.divide(times, own), '.2f', 'x')}."
        yield f"  The results differ: {found.detail}." if found else "  The results agree."


def _turn(run: Run, feeds: Mapping[str, Any]) -> float:
    """The median seconds per call in one turn.

    The first call, which finds the caches filled by the other, counts only if it is the only one.
    """
    marks = [time.perf_counter()]
    while marks[-1] < marks[0] + TURN_SECONDS:
        run(feeds)
        marks.append(time.perf_counter())
    seconds = np.diff(marks)
    return float(np.median(seconds[1:] if len(seconds) > 1 else seconds))


def _spread(values: Any, form: str, unit: str) -> str:
    """The median, with the 10th and 90th percentiles in brackets."""
    low, middle, high = np.percentile(values, [10, 50, 90])
    return f"{middle:{form}}{unit} ({low:{form}} to {high:{form}})"
