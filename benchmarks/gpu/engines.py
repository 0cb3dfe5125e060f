"""PyTorch, Splice and onnxruntime behind one interface. Inputs and outputs stay on the device."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import splice
from benchmarks.gpu.answers import allow_tf32
from benchmarks.gpu.export import OUTPUT
from benchmarks.gpu.machine import PEER_PROVIDERS
from benchmarks.gpu.models import Feeds
from benchmarks.gpu.plan import COMPILED, SPLICE, Line, precision_options

_TYPES = {"float32": torch.float32, "tf32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


class Call(NamedTuple):
    """An engine with its feeds in place."""

    run: Callable[[], object]
    """This is what is timed."""
    answer: Callable[[], Tensor]
    """It runs once more, and gives the output."""


Engine = Callable[[Feeds], Call]


def pytorch_engine(module: nn.Module, line: Line) -> Engine:
    """A copy of the module in the line's type. Images get that type, and channels last, before the clock starts."""
    dtype = _TYPES[line.precision]
    allow_tf32(line.precision == "tf32")
    module = copy.deepcopy(module).to(dtype, memory_format=torch.channels_last)
    forward = torch.compile(module, dynamic=False) if line.engine == COMPILED else module

    def bind(feeds: Feeds) -> Call:
        inputs = [x.to(dtype, memory_format=torch.channels_last) if x.ndim == 4 else x for x in feeds.values()]

        def run() -> Tensor:
            with torch.inference_mode():
                return forward(*inputs)

        return Call(run, run)

    return bind


def splice_engine(path: Path, line: Line, device: str) -> Engine:
    options = {"device": device, **precision_options(line.precision), **SPLICE[line.engine]}
    settings = splice.SessionOptions(allow_fallback=False, intra_op_num_threads=1)
    session = splice.InferenceSession(path, settings, providers=[("torch", options)])

    def bind(feeds: Feeds) -> Call:
        binding = session.io_binding()
        for name, x in feeds.items():
            binding.bind_ortvalue_input(name, splice.OrtValue.from_dlpack(x))
        return _bound_call(session, binding, device)

    return bind


def onnxruntime_engine(path: Path, device: str) -> Engine:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    provider = PEER_PROVIDERS[device]
    session = onnxruntime.InferenceSession(path, settings, [(provider, {"use_tf32": 0} if device == "cuda" else {})])
    if provider not in session.get_providers():
        raise RuntimeError(f"onnxruntime lists {provider}, but cannot start it.")

    def bind(feeds: Feeds) -> Call:
        binding = session.io_binding()
        for name, x in feeds.items():
            dtype = np.float32 if x.is_floating_point() else np.int64
            binding.bind_input(name, device, 0, dtype, list(x.shape), x.data_ptr())
        return _bound_call(session, binding, device)

    return bind


def _bound_call(session: Any, binding: Any, device: str) -> Call:
    binding.bind_output(OUTPUT, device, 0)
    run = partial(session.run_with_iobinding, binding)

    def answer() -> Tensor:
        run()
        return torch.tensor(binding.copy_outputs_to_cpu()[0])

    return Call(run, answer)
