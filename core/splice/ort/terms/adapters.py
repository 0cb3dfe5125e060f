"""What a run needs of a LoRA adapter. `ort/adapters.py` reads one from its file."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from splice.errors import InvalidArgument


class Adapter:
    """Tensors that a run takes as feeds, beside those of its caller."""

    def __init__(self) -> None:
        self._path = ""
        self._parameters: Mapping[str, NDArray[Any]] = {}


def with_adapters(feeds: Mapping[str, Any], adapters: Sequence[Adapter], *inputs: Container[str]) -> dict[str, Any]:
    """The feeds and the adapters' parameters. As in onnxruntime, an adapter wins over a feed and over later ones."""
    merged = dict(feeds)
    for adapter in reversed(adapters):
        for name, array in adapter._parameters.items():
            if not any(name in each for each in inputs):
                raise InvalidArgument(
                    f"The adapter {adapter._path} has the parameter {name!r}, and the model has no such input. "
                    f"Use the model that the adapter was made for."
                )
            merged[name] = array
    return merged
