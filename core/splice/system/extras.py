"""The packages that only some features need."""

from __future__ import annotations

import importlib

from splice.errors import ProviderUnavailable


class _MissingExtra(ProviderUnavailable, ImportError):
    """An ImportError too, since importing the feature's module raises it."""


def require(module: str, *, title: str, feature: str, extra: str) -> None:
    """Import `module`, which people know as `title`, or say how to install it."""
    try:
        importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise _MissingExtra(
            f"{feature} needs {title}, which cannot be imported ({error}). "
            f"Install Splice with the extra [{extra}], or run `pip install {module}`."
        ) from None
