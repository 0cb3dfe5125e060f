"""What a session minimises: a built-in loss, a tensor of the graph, or the user's function."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from splice.errors import InvalidArgument
from splice.model.source import Source
from splice.training.losses import LOSSES, as_tensors, hits
from splice.training.settings import Settings
from splice.training.targets import add_target

LossFunction = Callable[[Any, Any], Tensor]


class Objective:
    """From the tensors that the loss reads, and the labels, to the loss. Making one may add nodes to `source`."""

    def __init__(self, source: Source, settings: Settings, function: LossFunction | None, device: torch.device) -> None:
        self._name, self._function, self._device = settings.loss, function, device
        undone = LOSSES[settings.loss][1] if settings.loss in LOSSES else None
        targets = [add_target(source, name, undone) for name in settings.outputs]
        self.reads = [target.name for target in targets]
        self._class_axis = targets[0].class_axis

    def loss(self, outputs: Sequence[Tensor], feeds: Mapping[str, Any], labels: Any) -> tuple[Tensor, int]:
        """The loss, and the number of terms of which it is the mean."""
        name, labels = self._name, as_tensors(labels, self._device)
        if name in LOSSES:
            if not isinstance(labels, Tensor):
                raise InvalidArgument(f"The loss {name!r} needs an array of labels. Call step(feeds, labels).")
            return LOSSES[name][0](outputs[0], labels, self._class_axis)
        if self._function is None:
            if labels is not None:
                raise InvalidArgument(f"The graph computes the loss {name!r} from its inputs. Feed the labels as one.")
            return outputs[0].mean(), _rows(feeds)
        if isinstance(labels, Tensor) and labels.is_floating_point() and outputs[0].is_floating_point():
            labels = labels.to(outputs[0].dtype)
        loss = self._function(outputs[0] if len(outputs) == 1 else tuple(outputs), labels)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InvalidArgument(f"The loss must return a torch tensor of one number, but returned {loss!r:.60}.")
        return loss.reshape(()), _rows(feeds)

    def hits(self, outputs: Sequence[Tensor], labels: Any) -> int | None:
        """How many of the terms are classified rightly. None if the loss is not a classifier's."""
        return hits(self._name, outputs[0], as_tensors(labels, self._device), self._class_axis)


def _rows(feeds: Mapping[str, Any]) -> int:
    """The length of the first feed that has one, and at least 1."""
    for feed in feeds.values():
        if isinstance(feed, list) or getattr(feed, "ndim", 0) > 0:
            return max(len(feed), 1)
    return 1
