"""The models that are timed, with seeded random weights. Each has a full size, and a small one for the CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.gpu.models.encoders import Bert, VisionTransformer
from benchmarks.gpu.models.llama import Llama
from benchmarks.gpu.models.resnet import ResNet

Feeds = dict[str, Tensor]


@dataclass(frozen=True)
class Model:
    module: Callable[[], nn.Module]
    draw: Callable[[int, torch.Generator], Feeds]
    """Feeds for a batch size, named as the arguments of `forward`."""

    def build(self) -> nn.Module:
        """The module on the CPU, with the same weights in every process."""
        torch.manual_seed(0)
        module = self.module().eval().requires_grad_(False)
        for layer in module.modules():
            _randomise(layer)
        return module

    def feeds(self, batch: int, seed: int, device: str = "cpu") -> Feeds:
        return {name: x.to(device) for name, x in self.draw(batch, torch.Generator().manual_seed(seed)).items()}


def _randomise(layer: nn.Module) -> None:
    """Give a layer weights that keep the size of its input. No two are equal, or the exporter would merge them."""
    if isinstance(layer, nn.Conv2d):
        layer.weight *= 6**0.5  # From torch's variance of 1 / (3 fan-in) to 2 / fan-in, as a ReLU needs.
    elif isinstance(layer, nn.Linear):
        layer.weight *= 1.5  # Any more, and attention makes all the tokens of a deep model alike.
    elif isinstance(layer, nn.BatchNorm2d | nn.LayerNorm | nn.RMSNorm):
        layer.weight *= torch.empty_like(layer.weight).uniform_(0.8, 1.2)
        if not isinstance(layer, nn.RMSNorm):
            layer.bias.normal_(std=0.05)
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_(std=0.05)
            layer.running_var.uniform_(0.8, 1.2)


def _images(size: int, batch: int, generator: torch.Generator) -> Feeds:
    """Patches of colour under noise. Noise alone would be pooled to nearly the same answer for every image."""
    colour, patches, noise = (torch.randn(batch, 3, n, n, generator=generator) for n in (1, 4, size))
    return {"pixel_values": colour + 0.5 * functional.interpolate(patches, size) + 0.3 * noise}


def _tokens(vocabulary: int, length: int, batch: int, generator: torch.Generator) -> Feeds:
    return {"input_ids": torch.randint(1, vocabulary, (batch, length), generator=generator)}


def _padded_tokens(vocabulary: int, length: int, batch: int, generator: torch.Generator) -> Feeds:
    mask = (torch.arange(length) < torch.randint(length // 2, length, (batch, 1), generator=generator)).long()
    return {"input_ids": _tokens(vocabulary, length, batch, generator)["input_ids"] * mask, "attention_mask": mask}


_FULL = {
    "resnet50": Model(partial(ResNet, depths=(3, 4, 6, 3), width=64, classes=1000), partial(_images, 224)),
    "bert": Model(partial(Bert, vocabulary=30522, layers=12, width=768, heads=12), partial(_padded_tokens, 30522, 128)),
    "vit": Model(
        partial(VisionTransformer, size=224, layers=12, width=768, heads=12, classes=1000), partial(_images, 224)
    ),
    "llama": Model(
        partial(Llama, vocabulary=32000, layers=12, width=768, heads=12, kv_heads=4, hidden=2432),
        partial(_tokens, 32000, 128),
    ),
}
_SMALL = {
    "resnet50": Model(partial(ResNet, depths=(1, 1), width=8, classes=50), partial(_images, 32)),
    "bert": Model(partial(Bert, vocabulary=100, layers=1, width=32, heads=2), partial(_padded_tokens, 100, 16)),
    "vit": Model(partial(VisionTransformer, size=32, layers=1, width=32, heads=2, classes=50), partial(_images, 32)),
    "llama": Model(
        partial(Llama, vocabulary=100, layers=1, width=64, heads=4, kv_heads=2, hidden=96), partial(_tokens, 100, 16)
    ),
}
MODELS = {"cuda": _FULL, "cpu": _SMALL}
