"""The parts of `InferenceSession`, `IOBinding` and `OrtValue` that are there only because onnxruntime has them."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any, Self

_IGNORED_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
PUBLISHED = frozenset({"_providers", "_provider_options", "_inputs_meta", "_outputs_meta", "_model_bytes"})
"""Private attributes of onnxruntime's session that programs read all the same."""


class SessionExtras:
    def disable_fallback(self) -> None:
        """Does nothing. onnxruntime changes providers after one has failed, and Splice never does."""

    def enable_fallback(self) -> None:
        """Does nothing, like `disable_fallback`."""


class BindingExtras:
    def get_outputs_as_ortvaluevector(self: Any) -> list[Any]:
        """The same as `get_outputs`."""
        return self.get_outputs()

    @property
    def _iobinding(self) -> Self:
        """The binding itself. Programs reach through onnxruntime's wrapper by this name."""
        return self


class ValueExtras:
    def is_sparse_tensor(self) -> bool:
        """False: Splice has no sparse tensors."""
        return False

    @property
    def _ortvalue(self) -> Self:
        """The value itself. Programs reach through onnxruntime's wrapper by this name."""
        return self


def publish(session: Any) -> None:
    """Set the attributes in `PUBLISHED`, but for the model's bytes, which are made on demand."""
    session._providers = session.get_providers()
    session._provider_options = session.get_provider_options()
    session._inputs_meta = session.get_inputs()
    session._outputs_meta = session.get_outputs()


def ignore_keywords(names: Iterable[str]) -> None:
    """Warn of each keyword that onnxruntime does not know either."""
    for name in sorted(set(names) - _IGNORED_KEYWORDS):
        warnings.warn(f"InferenceSession has no argument {name!r}. Like onnxruntime, it ignores it.", stacklevel=3)
