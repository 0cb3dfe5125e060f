"""Time the torch provider against eager PyTorch on the same modules: `python benchmarks/torch_eager.py cuda`.

Inputs and outputs stay on the device for both. The two take turns, and each one's median counts.
"""

import io
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import nn

import splice


def modules() -> dict[str, tuple[nn.Module, torch.Tensor]]:
    widths = [3, 64, 128, 256, 512]
    stages = [
        nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.ReLU(), nn.Conv2d(b, b, 3, 1, 1), nn.ReLU())
        for a, b in pairwise(widths)
    ]
    layer = nn.TransformerEncoderLayer(384, 12, 1536, activation="gelu", batch_first=True)
    return {
        "cnn": (nn.Sequential(*stages), torch.randn(4, 3, 224, 224)),
        "encoder": (nn.TransformerEncoder(layer, 6), torch.randn(4, 128, 384)),
    }


@torch.no_grad()
def eager_run(module: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return module(x)


def bound_run(model: bytes, x: torch.Tensor, **options: object) -> Callable[[], object]:
    session = splice.InferenceSession(model, providers=[("torch", {"device": str(x.device), **options})])
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", splice.OrtValue.from_dlpack(x))
    binding.bind_output("y", x.device.type, x.device.index or 0)
    return partial(session.run_with_iobinding, binding)


def main(device: str) -> None:
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    for name, (module, x) in modules().items():
        file = io.BytesIO()
        torch.onnx.export(module.eval(), (x,), file, input_names=["x"], output_names=["y"], dynamo=False)
        module, x = module.to(device), x.to(device)
        runs = {"eager": partial(eager_run, module, x), "splice": bound_run(file.getvalue(), x)}
        if x.is_cuda:
            runs["splice with CUDA graphs"] = bound_run(file.getvalue(), x, cuda_graphs=True)
        times: dict[str, list[float]] = {engine: [] for engine in runs}
        for _ in range(30):
            for engine, run in runs.items():
                start = time.perf_counter()
                run()
                if x.is_cuda:
                    torch.cuda.synchronize(x.device)
                times[engine].append(time.perf_counter() - start)
        medians = {engine: statistics.median(each[5:]) for engine, each in times.items()}
        print(name, *(f"| {e} {t * 1e3:.2f} ms, {medians['eager'] / t:.2f}x" for e, t in medians.items()))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "cpu")
