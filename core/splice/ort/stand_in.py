"""What the package in `site` is made of."""

from __future__ import annotations

import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import splice
from splice.ort.install import SITE
from splice.ort.names import ERRORS, rare_name
from splice.ort.terms.providers import CPU


class InferenceSession(splice.InferenceSession):
    """A session whose default providers go by onnxruntime's name too, since the libraries know no other."""

    def get_providers(self) -> list[str]:
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, Any]]:
        return super().get_provider_options() if self._requests else {CPU: {}}


def contents(with_errors: bool = False) -> dict[str, Any]:
    """The globals of one of the package's modules."""
    names = {name: getattr(splice, name) for name in vars(splice)["__all__"]} | {"InferenceSession": InferenceSession}
    if with_errors:
        names |= ERRORS
    return {**names, "__all__": list(names), "__getattr__": _rare}


def _rare(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return rare_name(name, splice)


def real_folders(*inside: str) -> list[str]:
    """The folders of an installed onnxruntime. Its tools, such as `quantization`, work on top of Splice."""
    spec = PathFinder.find_spec("onnxruntime", [entry for entry in sys.path if Path(entry) != SITE])
    return [str(Path(folder, *inside)) for folder in (spec and spec.submodule_search_locations) or ()]
