"""The job that writes a model's ONNX file, and the right answers beside it."""

from pathlib import Path

import torch

from benchmarks.gpu.answers import right_answers
from benchmarks.gpu.channel import Channel
from benchmarks.gpu.models import MODELS
from benchmarks.gpu.plan import BATCHES

OUTPUT = "output"


def model_path(folder: Path, model: str) -> Path:
    return folder / f"{model}.onnx"


def answers_path(folder: Path, model: str, batch: int) -> Path:
    return folder / f"{model}-{batch}.pt"


def export(channel: Channel, device: str, model: str) -> None:
    with channel.step(f"export {model}") as result:
        chosen = MODELS[device][model]
        module, feeds = chosen.build(), chosen.feeds(batch=2, seed=0)  # A size of 1 would be taken as fixed.
        axes = {name: {0: "batch"} if x.is_floating_point() else {0: "batch", 1: "length"} for name, x in feeds.items()}
        torch.onnx.export(
            module,
            tuple(feeds.values()),
            model_path(channel.folder, model),
            input_names=list(feeds),
            output_names=[OUTPUT],
            dynamic_shapes=axes,
            dynamo=True,
        )
        module.to(device)
        for batch in BATCHES[device]:
            torch.save(right_answers(chosen, module, batch, device), answers_path(channel.folder, model, batch))
        result.summary = f"{sum(each.numel() for each in module.parameters()):,} parameters"
