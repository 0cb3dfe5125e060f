"""The built-in losses. Each is a mean, and comes with the number of its terms, by which virtual batches weigh it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from splice.errors import InvalidArgument
from splice.model.ports import declared_port
from splice.model.source import Source
from splice.system.wording import listed, shape_text, suggestion
from splice.training.precision import wide

IGNORED = -100
Loss = Callable[[Tensor, Tensor, int | None], tuple[Tensor, int]]


def as_tensors(labels: Any, device: torch.device) -> Any:
    """The labels on the device. Arrays and lists of numbers become tensors, also within a dict or a tuple of arrays."""
    if labels is None:
        return None
    if isinstance(labels, Tensor):
        return labels.detach().to(device)
    if isinstance(labels, Mapping):
        return {key: as_tensors(value, device) for key, value in labels.items()}
    if isinstance(labels, tuple) and any(isinstance(each, np.ndarray | Tensor) for each in labels):
        return tuple(as_tensors(each, device) for each in labels)
    try:
        array = wide(np.asarray(labels))
        if array.dtype.kind not in "biuf":
            raise ValueError(f"they are of type {array.dtype}")
    except ValueError as error:
        raise InvalidArgument(f"The labels must be an array of numbers, but {error}. Number the classes.") from None
    dtype = np.dtype(np.int64) if array.dtype.kind in "iu" else array.dtype.newbyteorder("=")
    return torch.from_numpy(np.array(array, dtype, order="C")).to(device)


def cross_entropy(output: Tensor, labels: Tensor, class_axis: int | None) -> tuple[Tensor, int]:
    scores, labels = by_class(output, labels, class_axis)
    classes = scores.shape[1]
    if labels.ndim == 2:
        if (labels < 0).any() or ((labels.sum(1) - 1).abs() > 1e-2).any():
            raise InvalidArgument(
                "Labels of the output's shape are probabilities, and each row must sum to 1. "
                "For several classes at once, use loss='bce_with_logits'."
            )
        return functional.cross_entropy(scores, labels.to(scores.dtype)), len(scores)
    counted = labels[labels != IGNORED]
    wrong = counted[(counted < 0) | (counted >= classes) | (counted != counted.long())]
    if len(wrong):
        raise InvalidArgument(
            f"A label must be a class from 0 to {classes - 1}, or {IGNORED} to ignore it, but one is {wrong[0].item()}."
        )
    return functional.cross_entropy(scores, labels.long(), ignore_index=IGNORED), len(counted)


def by_class(output: Tensor, labels: Tensor, class_axis: int | None) -> tuple[Tensor, Tensor]:
    """Scores as [row, class], and labels as [row] or [row, class]. The labels' shape tells the axis of classes."""
    rank = output.ndim
    usual = [rank - 1, 1] if rank < 4 else [1, rank - 1]  # Sequences have their classes last, and images second.
    axes = [class_axis % rank] if class_axis is not None and rank else [axis for axis in usual if 0 <= axis < rank]
    axes = [axis for axis in axes if output.shape[axis] > 1]
    for axis in axes:
        scores = output.movedim(axis, -1)
        rows = scores.reshape(-1, scores.shape[-1])
        if _squeezed(labels.shape) == _squeezed(scores.shape[:-1]):
            return rows, labels.reshape(-1).to(labels.dtype if labels.is_floating_point() else torch.int64)
    if axes and _squeezed(labels.shape) == _squeezed(output.shape):  # The labels are probabilities.
        axis = axes[0]
        rows, probabilities = (
            each.reshape(output.shape).movedim(axis, -1).reshape(-1, output.shape[axis]) for each in (output, labels)
        )
        return rows, probabilities.to(output.dtype)
    raise InvalidArgument(
        f"Labels of shape {shape_text(labels.shape)} do not fit scores of shape {shape_text(output.shape)}. "
        f"cross_entropy takes one class for each row of two or more scores. For one score, use 'bce_with_logits'."
    )


def hits(loss: str | None, output: Tensor, labels: Tensor, class_axis: int | None) -> int | None:
    """How many of the loss's terms are classified rightly. None if it is not a classifier's."""
    if loss == "cross_entropy":
        scores, labels = by_class(output, labels, class_axis)
        return int((scores.argmax(1) == (labels.argmax(1) if labels.ndim == 2 else labels)).sum())
    if loss == "bce_with_logits":
        return int(((output > 0) == (labels.reshape(output.shape) > 0.5)).sum())
    return None


def _pairwise(function: Callable[..., Tensor], output: Tensor, labels: Tensor, _: int | None) -> tuple[Tensor, int]:
    """A loss that compares each element of the output with its own label."""
    if _squeezed(labels.shape) != _squeezed(output.shape):  # Broadcasting would compare every row with every label.
        raise InvalidArgument(
            f"The labels must have the output's shape {shape_text(output.shape)}, but have {shape_text(labels.shape)}."
        )
    return function(output, labels.reshape(output.shape).to(output.dtype)), output.numel()


def _binary(output: Tensor, labels: Tensor) -> Tensor:
    if ((labels < 0) | (labels > 1)).any():
        raise InvalidArgument("The labels of bce_with_logits must be from 0 to 1.")
    return functional.binary_cross_entropy_with_logits(output, labels)


def _squeezed(shape: torch.Size) -> list[int]:
    return [size for size in shape if size != 1]


# Each loss, and the operator that it would apply a second time if the model ended in it.
LOSSES: dict[str, tuple[Loss, str | None]] = {
    "cross_entropy": (cross_entropy, "Softmax"),
    "bce_with_logits": (partial(_pairwise, _binary), "Sigmoid"),
    "mse": (partial(_pairwise, functional.mse_loss), None),
    "l1": (partial(_pairwise, functional.l1_loss), None),
}


def loss_inputs(source: Source, loss: Any, named: list[str] | None) -> list[str]:
    """The tensors that the loss reads: those named, or else the first output of floats."""
    graph = source.skeleton.graph
    outputs, tensors = [info.name for info in graph.output], {name for node in graph.node for name in node.output}
    if not callable(loss) and not (isinstance(loss, str) and loss in LOSSES):
        if not isinstance(loss, str) or loss not in tensors:
            raise InvalidArgument(
                f"loss must be one of {listed(LOSSES)}, an output's name or a function, but is {loss!r}."
                f"{suggestion(loss, [*LOSSES, *outputs])}"
            )
        return [loss]
    if unknown := [name for name in named or () if name not in tensors]:
        name = unknown[0]
        raise InvalidArgument(f"The model computes no {name!r}.{suggestion(name, tensors)} It gives {listed(outputs)}.")
    if named and len(named) > 1 and not callable(loss):
        raise InvalidArgument(f"The loss {loss!r} reads one output. For several, pass a function as loss.")
    floats = [
        port.name for port in map(declared_port, graph.output) if port.dtype is None or "float" in port.dtype.name
    ]
    return named or (floats or outputs)[:1]
