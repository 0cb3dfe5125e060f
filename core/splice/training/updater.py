"""From gradients to new weights: the optimiser, and the virtual batch that feeds it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from splice.errors import NotFinite

OPTIMIZERS: dict[str, Any] = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
GATHERED = "gathered"


class Updater:
    """Changes the weights in place. `steps` and `terms` count what the current virtual batch has gathered."""

    def __init__(self, weights: Mapping[str, Tensor], kind: str, momentum: float, weight_decay: float) -> None:
        self._weights = weights
        settings = {"weight_decay": weight_decay} | ({"momentum": momentum} if kind == "sgd" else {})
        self._optimizer = OPTIMIZERS[kind](list(weights.values()), lr=1.0, fused=True, **settings)
        self.drop()

    def drop(self) -> None:
        """Forget a partly gathered virtual batch."""
        self._sums: list[Tensor] = []
        self.steps, self.terms = 0, 0

    def gradients(self, loss: Tensor) -> list[Tensor]:
        """The loss's gradient for each weight. Raises NotFinite if one holds an infinity or a NaN."""
        found = torch.autograd.grad(loss, list(self._weights.values()), materialize_grads=True)
        # An infinity or NaN survives a sum. Only if that is not finite is a closer look needed.
        if not torch.stack([each.sum().float() for each in found]).isfinite().all():
            for name, gradient in zip(self._weights, found, strict=True):
                if not gradient.isfinite().all():
                    raise NotFinite(
                        f"The gradient of {name!r} is not finite, so nothing was changed. "
                        f"Check the feeds and labels, or lower the learning rate."
                    )
        return [each.contiguous() for each in found]  # The fused optimisers take them to lie like their weights.

    def add(self, gradients: Sequence[Tensor], terms: int, every: int, learning_rate: float) -> None:
        """Take the gradients of a mean over `terms`. The weights change on one call in `every`."""
        if every > 1:
            self._sums = self._sums or [torch.zeros_like(each) for each in gradients]
            for total, gradient in zip(self._sums, gradients, strict=True):
                total.add_(gradient, alpha=terms)
            self.steps, self.terms = self.steps + 1, self.terms + terms
            if self.steps < every:
                return
            gradients = [total.div_(self.terms) for total in self._sums]
            self.drop()
        for weight, gradient in zip(self._weights.values(), gradients, strict=True):
            weight.grad = gradient
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.step()
        self._optimizer.zero_grad()

    def state(self) -> dict[str, dict[str, Tensor]]:
        """For each weight, the optimiser's tensors and the gradient gathered so far."""
        found = {name: dict(self._optimizer.state.get(weight, {})) for name, weight in self._weights.items()}
        for name, total in zip(self._weights, self._sums, strict=False):
            found[name][GATHERED] = total
        return found

    def restore(self, state: Mapping[str, Mapping[str, Tensor]], steps: int, terms: int) -> None:
        """Take over what `state` gave. Raises ValueError if a tensor does not fit its weight."""
        for name, weight in self._weights.items():
            tensors = {key: each.to(weight.device) for key, each in state[name].items()}
            for key, each in tensors.items():  # Native code would read past a tensor that is too small.
                wanted = ((), torch.float32) if key == "step" else (weight.shape, weight.dtype)
                if (each.shape, each.dtype) != wanted:
                    raise ValueError(f"its {key} does not fit {name!r}")
            if steps:
                self._sums.append(tensors.pop(GATHERED))
            self._optimizer.state[weight] = tensors
        self.steps, self.terms = steps, terms
