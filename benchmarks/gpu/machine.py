"""The first job: find the versions, the device, and how many jobs fit side by side."""

import os
import platform
from contextlib import suppress
from importlib import metadata

import torch

import splice
from benchmarks.gpu.channel import Channel
from benchmarks.gpu.plan import MACHINE
from splice.system.machine import usable_cores, usable_memory

GIB = 1 << 30
HOST_BYTES_PER_JOB = {"cuda": 5 * GIB, "cpu": GIB}  # torch, Inductor and a few copies of the largest model.
GPU_BYTES_PER_JOB = 4 * GIB  # A context, the weights, and the activations of a large batch with its CUDA graph.
PEER_PROVIDERS = {"cuda": "CUDAExecutionProvider", "cpu": "CPUExecutionProvider"}


def describe(channel: Channel, device: str) -> None:
    with channel.step(MACHINE) as result:
        versions = {"Splice": splice.__version__, "Python": platform.python_version(), "torch": torch.__version__}
        for name in ("triton", "onnx", "onnx-ir", "onnxscript", "onnxruntime", "onnxruntime-gpu"):
            with suppress(metadata.PackageNotFoundError):
                versions[name] = metadata.version(name)
        result.facts["versions"] = versions

        cores = min(os.cpu_count() or 1, 2 * usable_cores())  # Compiling gains from both threads of a core.
        if hasattr(os, "sched_getaffinity"):
            cores = min(cores, len(os.sched_getaffinity(0)))
        slots = min(cores, usable_memory() // HOST_BYTES_PER_JOB[device])
        result.summary = f"{platform.machine()}, {cores} cores, {usable_memory() / GIB:.0f} GiB"
        if device == "cuda":
            if not torch.cuda.is_available():
                result.fail(f"torch {torch.__version__} finds no GPU. Use --device cpu to run without one.")
                return
            free, total = torch.cuda.mem_get_info()
            slots = min(slots, free // GPU_BYTES_PER_JOB)
            versions.update(CUDA=torch.version.cuda, cuDNN=torch.backends.cudnn.version())
            result.summary = f"{torch.cuda.get_device_name()} with {total / GIB:.0f} GiB; {result.summary}"
        result.facts.update(slots=max(slots, 1), has_peer=_has_peer(device))


def _has_peer(device: str) -> bool:
    try:
        import onnxruntime
    except (ImportError, OSError):
        return False
    return PEER_PROVIDERS[device] in onnxruntime.get_available_providers()
