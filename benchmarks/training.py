"""A training step beside the native torch module's, in turns.

    pip install transformers && python benchmarks/training.py RESNET50.onnx [--device cuda]

RESNET50.onnx is an export of microsoft/resnet-50 with an open batch size. The other weights are downloaded.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from torch.nn import functional
from transformers import AutoModel, AutoModelForImageClassification

from splice.training import TrainingSession

Step = Callable[[], float]


def native(module: torch.nn.Module, loss: Callable[[], torch.Tensor]) -> Step:
    optimizer = torch.optim.AdamW([each for each in module.parameters() if each.requires_grad], 1e-5)

    def step() -> float:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        return value.item()

    return step


def minilm(device: str, rows: int, tokens: int) -> tuple[Step, Step]:
    """Splice's step and torch's, which train every weight. The export has no Dropout, so the module's is off too."""
    rng = np.random.default_rng(0)
    ids, labels = rng.integers(1000, 30000, (rows, tokens)), rng.standard_normal((rows, tokens, 384), np.float32)
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = TrainingSession(path, "mse", "adamw", 1e-5, device=device)
    module = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False).to(device)

    def loss() -> torch.Tensor:
        hidden = module(**{name: torch.from_numpy(x).to(device) for name, x in feeds.items()}).last_hidden_state
        return functional.mse_loss(hidden, torch.from_numpy(labels).to(device))

    return lambda: session.step(feeds, labels), native(module.eval(), loss)


def resnet50(path: str, device: str, rows: int) -> tuple[Step, Step]:
    """Splice's step and torch's, which train the head alone. The frozen layers keep their statistics in both."""
    rng = np.random.default_rng(0)
    x, labels = rng.standard_normal((rows, 3, 224, 224), np.float32), rng.integers(1000, size=rows)
    session = TrainingSession(path, "cross_entropy", "adamw", 1e-5, ["*classifier*"], device)
    (port,) = session.get_inputs()
    session.resize({port.name: x.shape})
    module = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").to(device)
    module.resnet.requires_grad_(False)

    def loss() -> torch.Tensor:
        return functional.cross_entropy(module(torch.from_numpy(x).to(device)).logits, torch.tensor(labels).to(device))

    return lambda: session.step({port.name: x}, labels), native(module.eval(), loss)


def race(title: str, ours: Step, theirs: Step, rounds: int = 9) -> None:
    times: list[list[float]] = [[], []]
    for _ in range(rounds + 2):
        losses = []
        for step, taken in zip((ours, theirs), times, strict=True):
            start = time.perf_counter()
            losses.append(step())
            taken.append(time.perf_counter() - start)
    a, b = (statistics.median(taken[2:]) for taken in times)
    print(f"{title}: Splice {a * 1e3:.0f} ms, torch {b * 1e3:.0f} ms, {a / b:.2f} of its time; last losses {losses}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("resnet50")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    for rows, tokens in ((8, 128), (2, 32)):
        race(f"MiniLM, all weights, {rows} x {tokens} tokens", *minilm(arguments.device, rows, tokens))
    race("ResNet-50, head only, 8 images", *resnet50(arguments.resnet50, arguments.device, 8))


if __name__ == "__main__":
    main()
