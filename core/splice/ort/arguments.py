"""onnxruntime's helper for the arguments `providers` and `provider_options`, which libraries call themselves."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from splice.errors import InvalidArgument
from splice.options import read_requests


def check_and_normalize_provider_args(
    providers: Sequence[Any] | None,
    provider_options: Sequence[Mapping[Any, Any]] | None,
    available_provider_names: Sequence[str],
) -> tuple[list[str], list[dict[str, str]]]:
    """The providers' names, each once, and their options as text."""
    paired = isinstance(providers, Sequence) and isinstance(provider_options, Sequence)
    if providers and provider_options is not None and not (paired and len(providers) == len(provider_options)):
        raise InvalidArgument(f"provider_options must be a list of one dict per provider, but is {provider_options!r}.")
    found: dict[str, dict[str, str]] = {}
    for provider, options in read_requests(providers, provider_options):
        name = provider if isinstance(provider, str) else provider.name
        if name not in available_provider_names:
            warnings.warn(f"Provider {name!r} is not among {list(available_provider_names)}.", stacklevel=2)
        if name in found:
            warnings.warn(f"Provider {name!r} is listed twice, and only the first counts.", stacklevel=2)
        found.setdefault(name, {str(key): str(value) for key, value in options.items()})
    return list(found), list(found.values())
