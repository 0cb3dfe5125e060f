"""What `splice.training` needs of the provider that plugins.toml names as `training`."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any, Protocol, runtime_checkable

from splice.contract.devices import Device
from splice.contract.provider import Provider


class AutogradProvider(Provider, Protocol):
    """A provider whose tensors are torch's, and whose kernels let autograd follow them."""

    @property
    def device(self) -> Device:
        """A device of its own, even on the CPU: a tensor that leaves it loses its gradient."""

    @property
    def torch_device(self) -> Any:
        """The `torch.device` on which the weights and the labels are to lie."""

    def computing(
        self, threads: int, training: bool, seed: int, momentum: float | None
    ) -> AbstractContextManager[None]:
        """Surrounds one step. `seed` is for its random numbers, and `momentum` overrides BatchNormalization's."""


@runtime_checkable
class Trainable(Protocol):
    """A provider that can serve training. It is started with the option `device`."""

    def for_training(self, watched: Collection[str], normalising: Collection[str]) -> AutogradProvider:
        """The provider for a training session.

        It must claim the nodes named in `watched`, which grows as plans are made. The BatchNormalization nodes in
        `normalising` have a train mode, as has every Dropout.
        """
