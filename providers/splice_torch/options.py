"""The provider's options, checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from splice.errors import InvalidArgument

_PRECISIONS = {"float32": None, "float16": torch.float16, "bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class Options:
    """docs/torch.md describes them."""

    device: torch.device
    nodes: Sequence[str] | None = None
    cuda_graphs: bool = False
    allow_tf32: bool = False
    precision: str = "float32"
    compile: bool = False

    def __post_init__(self) -> None:
        nodes = self.nodes
        if nodes is not None and not (isinstance(nodes, list | tuple) and all(isinstance(n, str) for n in nodes)):
            raise InvalidArgument(f"The option nodes must be a list of patterns such as '/layer1/*', but is {nodes!r}.")
        for name in ("cuda_graphs", "allow_tf32", "compile"):
            setting = getattr(self, name)
            if setting not in (True, False):
                raise InvalidArgument(f"The option {name} must be True or False, but is {setting!r}.")
            if setting and name != "compile" and self.device == torch.device("cpu"):
                raise InvalidArgument(f"The option {name} needs device='cuda'.")
        if not isinstance(self.precision, str) or self.precision not in _PRECISIONS:
            raise InvalidArgument(
                f"The option precision must be 'float32', 'float16' or 'bfloat16', but is {self.precision!r}."
            )

    @property
    def low_type(self) -> torch.dtype | None:
        """The 16-bit type that `precision` names."""
        return _PRECISIONS[self.precision]
