"""onnxruntime's questions about the providers of this machine."""

from __future__ import annotations

from splice.errors import SpliceError
from splice.ort.terms import providers
from splice.ort.terms.providers import CPU, CUDA, DNNL
from splice.plugins.catalogue import Catalogue
from splice.plugins.config import built_in
from splice.plugins.registry import Registry


def get_available_providers() -> list[str]:
    """Those of onnxruntime's names that work here, in order of priority. `splice providers` lists Splice's own."""
    if not providers.has_driver():
        return [CPU]
    try:
        registry = Registry()
    except SpliceError:  # The environment names a bad plugins file, which is for a session to report.
        registry = Registry(built_in())
    return providers.available(Catalogue(registry))


def get_all_providers() -> list[str]:
    """All of onnxruntime's names that Splice knows."""
    return [CUDA, DNNL, CPU]


def get_device() -> str:
    """The best kind of device that can be used: "GPU" or "CPU"."""
    return "GPU" if CUDA in get_available_providers() else "CPU"
