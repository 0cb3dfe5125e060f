"""The forms in which the argument `providers` may be given."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from splice.contract import ProviderSpec
from splice.errors import InvalidArgument
from splice.ort.terms.providers import CPU, is_ort_name

ProviderArgument = str | ProviderSpec | tuple[str | ProviderSpec, Mapping[str, Any]]
Request = tuple[str | ProviderSpec, dict[str, Any]]
"""A provider that is asked for, and its options."""


def read_requests(
    providers: Sequence[ProviderArgument] | None, options: Sequence[Mapping[str, Any]] | None = None
) -> list[Request]:
    """The providers with their options, which may come beside each or as a list of their own."""
    providers = [str(providers)] if is_ort_name(providers) else providers
    if providers is not None and not isinstance(providers, list | tuple):
        raise InvalidArgument(f"providers must be a list, such as ['fused', 'numpy'], but is {providers!r}.")
    entries: Sequence[Any] = providers or ()
    if providers and options is not None:
        if not isinstance(options, list | tuple) or len(options) != len(providers):
            problem = f"provider_options must be a list of one dict per provider, but is {options!r}."
            if not all(map(is_ort_name, providers)):
                raise InvalidArgument(problem)
            warnings.warn(f"{problem} Like onnxruntime, Splice uses the CPU.", stacklevel=3)
            return [(CPU, {})]
        entries = list(zip(providers, options, strict=True))
    requests: list[Request] = []
    for entry in entries:
        match entry:
            case (str() | ProviderSpec() as provider, Mapping() as settings):
                requests.append((provider, dict(settings)))
            case str() | ProviderSpec():
                requests.append((entry, {}))
            case _:
                raise InvalidArgument(f"A provider is a name, a ProviderSpec or (name, options), but got {entry!r}.")
    return requests
