"""What the package in `site` is made of."""

from __future__ import annotations

import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import splice
from splice.ort.install import SITE
from splice.ort.names import ERRORS
from splice.plugins.aliases import CPU


class InferenceSession(splice.InferenceSession):
    """Its default providers go by onnxruntime's name too, since that is all that the libraries know."""

    def get_providers(self) -> list[str]:
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, Any]]:
        return super().get_provider_options() if self._requests else {CPU: {}}


def contents(with_errors: bool = False) -> dict[str, Any]:
    """For a module's globals."""
    names = {name: getattr(splice, name) for name in splice.__all__} | {"InferenceSession": InferenceSession}
    names |= ERRORS if with_errors else {}
    return {**names, "__all__": list(names), "__getattr__": _rare}


def _rare(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return vars(splice)["__getattr__"](name)


def real_folders(*inside: str) -> list[str]:
    """Of an installed onnxruntime. Its tools, such as `quantization`, are plain Python and work on top of Splice."""
    spec = PathFinder.find_spec("onnxruntime", [entry for entry in sys.path if Path(entry) != SITE])
    return [str(Path(folder, *inside)) for folder in (spec and spec.submodule_search_locations) or ()]
