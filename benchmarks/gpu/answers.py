"""The right answers, which are eager PyTorch's in float32, and the distance from them."""

import math

import torch
from torch import Tensor, nn

from benchmarks.gpu.models import Model

SEEDS = (1, 2)  # The first feeds are timed. The second show that a replay reads new values.


def allow_tf32(allowed: bool) -> None:
    # These set `fp32_precision` too. Setting only that makes torch raise wherever it still reads these.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


@torch.inference_mode()
def right_answers(model: Model, module: nn.Module, batch: int, device: str) -> list[Tensor]:
    """One for each seed, on the CPU."""
    allow_tf32(False)
    return [module(**model.feeds(batch, seed, device)).cpu() for seed in SEEDS]


def relative_error(got: Tensor, want: Tensor) -> float:
    """The RMS of the difference, as a share of the right answer's. It is infinite for a NaN or a wrong shape."""
    if got.shape != want.shape:
        return math.inf
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    error = float((got - want).norm() / want.norm())
    return math.inf if math.isnan(error) else error
