"""The tensors that training changes, beside the model that holds the others."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splice.errors import InvalidArgument, NotFinite
from splice.model.source import Source
from splice.runtime.mapped import private
from splice.system.wording import shape_text, suggestion
from splice.training.precision import wide
from splice.training.settings import Settings


def statistics_of(source: Source, settings: Settings) -> list[str]:
    """The running means and variances of the BatchNormalization nodes that have a train mode."""
    nodes = [node for node in source.skeleton.graph.node if node.name in settings.normalising]
    return [name for node in nodes for name in node.input[3:]]


def apart_from_files(source: Source) -> Source:
    """The model with its weights in memory. Were its file written over, no work could be saved without them."""
    return replace(source, weights={name: private(array) for name, array in source.weights.items()})


class Weights:
    """The trained weights and the running statistics, as torch tensors of at least 32 bits.

    `exact` has their values from a checkpoint, which are more exact than the model's if those have 16 bits.
    """

    def __init__(
        self, source: Source, settings: Settings, exact: Mapping[str, NDArray[Any]], device: torch.device
    ) -> None:
        self._statistics = statistics_of(source, settings)
        self.types = {name: source.weights[name].dtype for name in (*settings.trained, *self._statistics)}
        """The type that each has in the model."""
        self.frozen = Source(source.skeleton, {n: a for n, a in source.weights.items() if n not in self.types})
        with torch.inference_mode(False):
            self.tensors = {
                name: torch.tensor(exact[name] if exact else wide(source.weights[name]), device=device)
                for name in self.types
            }
        self.trained = {name: self.tensors[name].requires_grad_() for name in settings.trained}

    def for_pass(self) -> dict[str, Tensor]:
        """The tensors with copies of the statistics, which a pass changes in place and only a good step keeps."""
        return self.tensors | {name: self.tensors[name].clone() for name in self._statistics}

    def check_statistics(self, tensors: Mapping[str, Tensor]) -> None:
        for name in self._statistics:
            if not tensors[name].isfinite().all():
                raise NotFinite(f"The statistic {name!r} is not finite, so nothing was changed. Check the feeds.")

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Copies, in the model's types."""
        return {name: as_array(tensor).astype(self.types[name]) for name, tensor in self.tensors.items()}

    def update(self, weights: Mapping[str, Any]) -> None:
        """Overwrite some of the tensors. If any value is wrong, none is set."""
        checked = {name: self._checked(name, given) for name, given in weights.items()}
        with torch.no_grad():
            for name, array in checked.items():
                self.tensors[name].copy_(torch.from_numpy(array))

    def _checked(self, name: str, given: Any) -> NDArray[Any]:
        if name not in self.tensors:
            reason = "is frozen, or is not a weight" if name in self.frozen.weights else "is not in the model"
            raise InvalidArgument(f"{name!r} {reason}.{suggestion(name, self.tensors)} No weight was changed.")
        array = as_array(given) if isinstance(given, Tensor) else given
        dtype, shape = self.types[name], tuple(self.tensors[name].shape)
        is_array = isinstance(array, np.ndarray | np.generic)
        if not is_array or array.dtype.newbyteorder("=") != dtype or array.shape != shape:
            got = f"{array.dtype}{shape_text(array.shape)}" if isinstance(array, np.ndarray) else type(array).__name__
            raise InvalidArgument(f"{name!r} must be {dtype}{shape_text(shape)}, but got {got}. No weight was changed.")
        array = wide(np.array(array, dtype, order="C"))
        if not np.isfinite(array).all():
            raise InvalidArgument(f"{name!r} holds an infinity or NaN. No weight was changed.")
        return array


def as_array(tensor: Tensor) -> NDArray[Any]:
    return tensor.detach().cpu().numpy()
