"""One model on the torch provider alone, on each kind of device, against the numpy provider."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support.models import alone, assert_close, session
from support.torch_devices import on

_COMPUTING = ["cpu", "cpu:1", *(["cuda:0"] if torch.cuda.is_available() else [])]
on_real_devices = pytest.mark.parametrize("device", _COMPUTING)
on_all_devices = pytest.mark.parametrize("device", [*_COMPUTING, "meta"])  # `meta` fails whatever waits for it.


class _NoHostTensors(TorchDispatchMode):
    """As on CUDA, no operator takes tensors of both the host and the device, unless the host's are 0-d."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        assert len({x.device.type for x in tensors if x.ndim or not x.is_cpu}) < 2, f"{function} got a host tensor"
        return function(*args, **(kwargs or {}))


def run(device, data, feeds):
    return alone(data, on(device)).run(None, feeds)


def assert_like_numpy(device, data, feeds, tolerance=2e-5):
    """Assert that torch gives numpy's answer. On `meta`, that is its shapes."""
    want = session(data, "numpy").run(None, feeds)
    if device != "meta":
        assert_close(run(device, data, feeds), want, tolerance)
        return
    opened = alone(data, on(device))
    binding = opened.io_binding()
    for name, feed in feeds.items():
        binding.bind_cpu_input(name, feed)
    for output in opened.get_outputs():
        binding.bind_output(output.name, device)
    with _NoHostTensors():
        opened.run_with_iobinding(binding)
    assert [tuple(value.shape()) for value in binding.get_outputs()] == [each.shape for each in want]
