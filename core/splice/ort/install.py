"""Splice under the name `onnxruntime`, for libraries that import that themselves.

The folder `site` holds a package of that name and its metadata. Putting it first on `sys.path` serves every way of
looking for a package, and multiprocessing hands the path on to its children.
"""

from __future__ import annotations

import importlib
import sys
from pathlib import Path

from splice.errors import InvalidArgument

__all__ = ["install_as_onnxruntime"]

SITE = Path(__file__).parent / "site"


def install_as_onnxruntime() -> None:
    """Make `import onnxruntime` give Splice, in this process and in those that multiprocessing starts."""
    loaded = sys.modules.get("onnxruntime")
    if loaded is not None and not Path(getattr(loaded, "__file__", None) or "").is_relative_to(SITE):
        raise InvalidArgument(
            "onnxruntime is imported already, and what imported it would go on using it. "
            "Call splice.install_as_onnxruntime() before importing the libraries, or run `python -m splice.compat`."
        )
    if loaded is None:
        sys.modules.pop("onnxruntime", None)  # An entry of None blocks the import.
    sys.path[:] = [str(SITE), *(entry for entry in sys.path if entry != str(SITE))]
    importlib.import_module("onnxruntime")
