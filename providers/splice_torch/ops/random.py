"""Random operators. Each node has a generator of its own, so torch's global one is left alone."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache

import numpy as np
import torch
from onnx_ir import Node
from torch import Tensor

import splice
from splice_torch.table import Kind, op
from splice_torch.types import torch_type

lent_generator: ContextVar[torch.Generator | None] = ContextVar("generator", default=None)
"""The one generator that all nodes draw from during training, so that a checkpoint can keep its state."""


def _drawing(
    draw: Callable[..., Tensor],
    stretch: tuple[float, float],
    shape: list[int] | None,
    dtype: int,
    seed: float | None,
    device: torch.device,
) -> Callable[..., Tensor]:
    @cache
    def generator() -> torch.Generator:
        made = torch.Generator(device)
        if seed is None:
            made.seed()
        else:
            made.manual_seed(int(np.float32(seed).view(np.uint32)))
        return made

    def run(*like: Tensor) -> Tensor:
        source = lent_generator.get() or generator()
        numbers = draw(like[0].shape if like else shape, generator=source, dtype=torch.float32, device=device)
        return (numbers * stretch[0] + stretch[1]).to(torch_type(dtype) if dtype else like[0].dtype)

    return run


@op("RandomNormal", Kind.UNIQUE, factory=True)
@op("RandomNormalLike", Kind.UNIQUE, factory=True)
def random_normal(
    *,
    mean: float,
    scale: float,
    device: torch.device,
    shape: list[int] | None = None,
    dtype: int = 0,
    seed: float | None = None,
) -> Callable[..., Tensor]:
    return _drawing(torch.randn, (scale, mean), shape, dtype, seed, device)


@op("RandomUniform", Kind.UNIQUE, factory=True)
@op("RandomUniformLike", Kind.UNIQUE, factory=True)
def random_uniform(
    *,
    low: float,
    high: float,
    device: torch.device,
    shape: list[int] | None = None,
    dtype: int = 0,
    seed: float | None = None,
) -> Callable[..., Tensor]:
    return _drawing(torch.rand, (high - low, low), shape, dtype, seed, device)


def _at_inference(node: Node, ctx: splice.Context) -> str | None:
    modes = [ctx.constant(value) for value in ctx.inputs(node)[2:] if value]
    return "it may be in training mode" if any(mode is None or mode.any() for mode in modes) else None


@op("Dropout", Kind.MOVE, check=_at_inference)
def dropout(x: Tensor, *_: Tensor, seed: int = 0, is_test: int = 1) -> tuple[Tensor, Tensor]:
    return x, x.new_ones(()).expand(x.shape)


@op("Dropout", Kind.MOVE, since=10, check=_at_inference)
def dropout_with_flags(x: Tensor, *_: Tensor, seed: int = 0) -> tuple[Tensor, Tensor]:
    return x, x.new_ones((), dtype=torch.bool).expand(x.shape)
