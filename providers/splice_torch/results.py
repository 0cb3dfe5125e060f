"""Give a kernel's results on a device memory of their own, or the memory that the caller has bound them to."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

Results = tuple[list[Tensor], Tensor | None]
"""The outputs, and a flag if a fault is possible."""

Pairs = Sequence[tuple[int, int]]
"""The positions of inputs, each with that of the output that is bound to its memory."""


def memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def owned(results: Sequence[Tensor], inputs: Sequence[Tensor], weights: Collection[int]) -> list[Tensor]:
    """The results in memory that no input, weight or other result shares, since they may reach the caller as they are.

    weights: their addresses.
    """
    taken, outputs = set(map(memory_of, inputs)), []
    for result in results:
        memory = memory_of(result)
        if memory in taken or memory in weights or not result.is_contiguous():
            result = result.clone(memory_format=torch.contiguous_format)
        else:
            taken.add(memory)
        outputs.append(result)
    return outputs


def write_back(outputs: Sequence[Tensor], inputs: Sequence[Tensor], pairs: Pairs) -> list[Tensor]:
    """Copy outputs over their inputs, where they fit. Those inputs then stand for them. The outputs are `owned`."""
    fitting = {
        o: inputs[i] for i, o in pairs if (inputs[i].shape, inputs[i].dtype) == (outputs[o].shape, outputs[o].dtype)
    }
    if fitting:
        with torch.inference_mode():  # Only here can a tensor be written that was made in this mode.
            copy_all(list(fitting.values()), [outputs[o] for o in fitting])
    return [fitting.get(position, y) for position, y in enumerate(outputs)]


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Tensors of one type take one launch."""
    if len(targets) > 1:
        torch._foreach_copy_(targets, sources)
    elif targets:
        targets[0].copy_(sources[0])
