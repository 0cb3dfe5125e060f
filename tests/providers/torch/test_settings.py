import subprocess
import sys

import pytest
import torch

from splice import errors
from support.models import graph, normal, session
from support.torch_devices import on

# torch cannot put its switches back as they were at the start, so each case has a process.
SCRIPT = """
import os, torch
from splice_torch.settings import CPU_PRECISION, CUDA_PRECISION
b = torch.backends
switches = [b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul, b.mkldnn.conv, b.mkldnn.rnn]

def read():
    return [each.fp32_precision for each in switches]

def story(before, setting):
    "What the switches read while the program goes on to change those above them."
    exec(before)
    if setting:
        with CUDA_PRECISION.at(setting), CPU_PRECISION.at("ieee"):
            assert [each.replace("none", "ieee") for each in read()] == [setting] * 3 + ["ieee"] * 3
    seen = [read()]
    for above in (b, b.cudnn):
        for later in ("ieee", "tf32", "none"):
            above.fp32_precision = later
            seen.append(read())
    return seen

def in_child(*arguments):
    reader, writer = os.pipe()
    if not os.fork():
        try:
            os.write(writer, repr(story(*arguments)).encode())
        finally:
            os._exit(0)
    os.close(writer)
    return os.read(reader, 10000)

for before in [
    "",
    "b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'ieee'",
    "b.fp32_precision = b.cudnn.fp32_precision = 'tf32'",
    "b.fp32_precision = b.cuda.matmul.fp32_precision = 'tf32'",
    "torch.set_float32_matmul_precision('medium')",
    "b.cudnn.allow_tf32 = False",
]:
    print(all(in_child(before, setting) == in_child(before, None) != b"" for setting in ("ieee", "tf32")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It forks.")
def test_the_precision_switches_are_put_back_so_that_they_still_follow_those_above_them():
    assert subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True).stdout.split() == ["True"] * 7


def test_the_switches_are_put_back_after_an_error():
    feeds = {"x": normal(2, 3), "z": normal(2, 3)}
    opened = session(graph("y = Add(x, z)", feeds, dynamic=True), "torch")
    torch.backends.mkldnn.conv.fp32_precision = "bf16"
    try:
        with pytest.raises(errors.InvalidArgument):
            opened.run(None, {**feeds, "z": normal(2, 4)})
        assert torch.backends.mkldnn.conv.fp32_precision == "bf16"
    finally:
        torch.backends.mkldnn.conv.fp32_precision = "none"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "'float16' or 'bfloat16', but is 'int8'"),
        ({"precision": ["float16"]}, "option precision must be"),
        ({"compile": "yes"}, "compile must be True or False"),
        ({"allow_tf32": True}, "needs device='cuda'"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(errors.InvalidArgument, match=message):
        session(graph("y = Relu(x)", {"x": normal(2)}), ("torch", options))


def test_cudnns_attention_is_off_only_during_a_run_whose_shapes_may_be_new(monkeypatch):
    seen = []
    monkeypatch.setattr(torch.Tensor, "relu", lambda x: seen.append(torch.backends.cuda.cudnn_sdp_enabled()) or x)
    session(graph("y = Relu(x)", {"x": normal(2)}), on("cpu:1")).run(None, {"x": normal(2)})
    assert seen == [False] and torch.backends.cuda.cudnn_sdp_enabled()
