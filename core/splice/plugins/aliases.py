"""onnxruntime's names for providers, and the forms in which `providers` may be given."""

from __future__ import annotations

import ctypes
import importlib.util
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from splice.contract import ProviderSpec
from splice.errors import InvalidArgument, NotOffered, PluginError, ProviderUnavailable, UnknownProvider
from splice.options import Request
from splice.plugins.devices import GPU_PROVIDER
from splice.plugins.lineup import Member, resolve, start, start_lineup
from splice.plugins.registry import FALLBACK, Registry

ProviderArgument = str | ProviderSpec | tuple[str | ProviderSpec, Mapping[str, Any]]

CPU, DNNL, CUDA = "CPUExecutionProvider", "DnnlExecutionProvider", "CUDAExecutionProvider"
_ON_CPU = ("fused", FALLBACK)
_SUFFIX = "ExecutionProvider"


@dataclass(frozen=True)
class Lineup:
    members: Sequence[Member]
    named: Mapping[str, Mapping[str, Any]]
    """The providers' options, under the names by which they were asked for."""


def read_requests(
    providers: Sequence[ProviderArgument] | None, options: Sequence[Mapping[str, Any]] | None = None
) -> list[Request]:
    providers = [str(providers)] if is_alias(providers) else providers
    if providers is not None and not isinstance(providers, list | tuple):
        raise InvalidArgument(f"providers must be a list, such as ['fused', 'numpy'], but is {providers!r}.")
    entries: Sequence[Any] = providers or ()
    if providers and options is not None:
        if not isinstance(options, list | tuple) or len(options) != len(providers):
            problem = f"provider_options must be a list of one dict per provider, but is {options!r}."
            if not all(map(is_alias, providers)):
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


def line_up(registry: Registry, requests: Sequence[Request], allow_fallback: bool) -> Lineup:
    """Under onnxruntime's names, a provider that is unavailable is skipped with a warning, and the CPU comes last."""
    if not any(is_alias(name) for name, _ in requests):
        members = start_lineup(registry, requests, allow_fallback)
        given = [options for _, options in requests] + [{}] * len(members)
        return Lineup(members, {member.name: options for member, options in zip(members, given, strict=False)})
    own: list[Request] = []
    named: dict[str, Mapping[str, Any]] = {}
    for wanted, options in [*requests, *[(CPU, dict[str, Any]())] * allow_fallback]:
        name = getattr(wanted, "name", str(wanted))
        if name in (CPU, DNNL):
            listed = [each for each, _ in own]
            own += [(each, {}) for each in _ON_CPU if each not in listed and registry.is_enabled(each)]
            named.setdefault(name, {})
        elif name not in named or not is_alias(name):
            try:
                own.append(_translated(registry, name, options) if is_alias(wanted) else (wanted, options))
            except (ProviderUnavailable, PluginError) as error:
                warnings.warn(f"Provider {name!r} is not available, so the next is used. {error}", stacklevel=7)
            else:
                named[name] = {"device_id": 0, **options} if name == CUDA else options
    if not own:
        raise ProviderUnavailable("None of the providers is available, and the options allow no fallback to the CPU.")
    as_text = {name: {str(key): str(value) for key, value in options.items()} for name, options in named.items()}
    return Lineup(start_lineup(registry, own, False), as_text)


def is_alias(name: object) -> bool:
    return isinstance(name, str) and name.endswith(_SUFFIX)


def _translated(registry: Registry, name: str, options: Mapping[str, Any]) -> Request:
    if name != CUDA:
        try:
            return registry.find(name).name, dict(options)  # A plugin may stand in for one of onnxruntime's.
        except UnknownProvider:
            raise ProviderUnavailable(f"Splice has {', '.join(get_available_providers())}.") from None
    if not _has_driver():
        raise ProviderUnavailable("It needs an NVIDIA driver and a CUDA build of PyTorch.")
    if str(options.get("user_compute_stream", 0)) != "0":
        raise NotOffered("user_compute_stream cannot be honoured. Remove it, and run within torch.cuda.stream(...).")
    settings: dict[str, Any] = {"device": f"cuda:{options.get('device_id', 0)}"}
    for theirs, ours in (("use_tf32", "allow_tf32"), ("enable_cuda_graph", "cuda_graphs")):
        if theirs in options:
            settings[ours] = str(options[theirs]).lower() in ("1", "true")
    start(*resolve(registry, (GPU_PROVIDER, settings))).close()
    return GPU_PROVIDER, settings


@cache
def _has_driver() -> bool:
    """Asked first, because importing torch takes seconds."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return importlib.util.find_spec("torch") is not None


def get_available_providers() -> list[str]:
    """Those of onnxruntime's names that work here, in order of priority. `splice providers` lists Splice's own."""
    return [CUDA, CPU] if _has_driver() and importlib.import_module("torch").cuda.is_available() else [CPU]


def get_all_providers() -> list[str]:
    """All of onnxruntime's names that Splice knows."""
    return [CUDA, DNNL, CPU]


def get_device() -> str:
    return "GPU" if CUDA in get_available_providers() else "CPU"
