"""onnxruntime's names for providers, and what they stand for here."""

from __future__ import annotations

import ctypes
import sys
import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Protocol

from splice.contract import ProviderSpec
from splice.errors import NotOffered, PluginError, ProviderUnavailable, UnknownProvider

CPU, DNNL, CUDA = "CPUExecutionProvider", "DnnlExecutionProvider", "CUDAExecutionProvider"
_CUDA_SWITCHES = {"use_tf32": "allow_tf32", "enable_cuda_graph": "cuda_graphs"}
_USERS_FRAME = 7  # Counted from `translate` to the caller of InferenceSession.

_Request = tuple[str | ProviderSpec, dict[str, Any]]


class Catalogue(Protocol):
    """The providers that there are."""

    def on_cpu(self) -> Sequence[str]:
        """The names of those that stand for the CPU."""

    def find(self, name: str) -> str:
        """The name of the provider. Raises UnknownProvider if there is none."""

    def try_device(self, kind: str, options: dict[str, Any]) -> str:
        """The name of the provider that opens such devices. Raises if it does not start with these options."""


def is_ort_name(name: object) -> bool:
    return isinstance(name, str) and name.endswith("ExecutionProvider")


def translate(
    requests: Sequence[_Request], catalogue: Catalogue, allow_fallback: bool
) -> tuple[list[_Request], dict[str, Mapping[str, Any]]]:
    """The requests in Splice's names, and their options as text under the names that were asked for.

    As in onnxruntime, a provider that is unavailable is skipped with a warning, and the CPU comes last.
    """
    own: list[_Request] = []
    named: dict[str, Mapping[str, Any]] = {}
    for wanted, options in [*requests, (CPU, {})] if allow_fallback else requests:
        name = getattr(wanted, "name", str(wanted))
        if name in (CPU, DNNL):
            listed = [each for each, _ in own]
            own += [(each, {}) for each in catalogue.on_cpu() if each not in listed]
            named.setdefault(name, {})
        elif name not in named or not is_ort_name(name):
            try:
                own.append(_translated(name, options, catalogue) if is_ort_name(wanted) else (wanted, options))
            except (ProviderUnavailable, PluginError) as error:
                warning = f"Provider {name!r} is not available, so the next is used. {error}"
                warnings.warn(warning, stacklevel=_USERS_FRAME)
            else:
                named[name] = {"device_id": 0, **options} if name == CUDA else options
    if not own:
        raise ProviderUnavailable("None of the providers is available, and the options allow no fallback to the CPU.")
    return own, {name: {str(key): str(value) for key, value in options.items()} for name, options in named.items()}


def available(catalogue: Catalogue) -> list[str]:
    """Those of onnxruntime's names that work here, in order of priority."""
    try:
        _on_cuda({}, catalogue)
    except (ProviderUnavailable, PluginError):
        return [CPU]
    return [CUDA, CPU]


def device_of(name: object, options: Mapping[str, Any]) -> str:
    """The GPU that one of onnxruntime's providers uses, or ""."""
    return f"cuda:{options.get('device_id', 0)}" if name == CUDA else ""


@cache
def has_driver() -> bool:
    """Whether NVIDIA's driver is installed. It is asked first, because starting a GPU's provider takes seconds."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def _translated(name: str, options: Mapping[str, Any], catalogue: Catalogue) -> _Request:
    if name == CUDA:
        return _on_cuda(options, catalogue)
    try:
        return catalogue.find(name), dict(options)  # A plugin may stand in for one of onnxruntime's.
    except UnknownProvider:
        raise ProviderUnavailable(f"Splice has {', '.join(available(catalogue))}.") from None


def _on_cuda(options: Mapping[str, Any], catalogue: Catalogue) -> _Request:
    if not has_driver():
        raise ProviderUnavailable("It needs an NVIDIA driver and a CUDA build of PyTorch.")
    if str(options.get("user_compute_stream", 0)) != "0":
        raise NotOffered("user_compute_stream cannot be honoured. Remove it, and run within torch.cuda.stream(...).")
    settings: dict[str, Any] = {"device": device_of(CUDA, options)}
    for theirs, ours in _CUDA_SWITCHES.items():
        if theirs in options:
            settings[ours] = str(options[theirs]).lower() in ("1", "true")
    return catalogue.try_device("cuda", settings), settings
