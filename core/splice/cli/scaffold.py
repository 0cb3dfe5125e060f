"""`splice new-provider`: write a package that passes the kit."""

from __future__ import annotations

import re
from pathlib import Path
from string import Template

from splice.errors import InvalidArgument
from splice.plugins.config import built_in
from splice.system.files import atomic_folder

_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "provider.py": "src/$package/__init__.py",
    "test_conformance.py": "tests/test_conformance.py",
}


def write_package(name: str, folder: Path) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*", name):
        raise InvalidArgument(
            f"A provider's name is lower-case letters and digits, joined by _ or -, but got {name!r}."
        )
    if name in (*built_in().entries, "partitioner", "onnx"):
        raise InvalidArgument(f"The name {name!r} belongs to Splice itself. Choose another.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InvalidArgument(f"{folder} exists and is not an empty folder. Name a new one.")
    words = {"name": name, "package": f"splice_{name.replace('-', '_')}"}
    with atomic_folder(folder.resolve()) as root:
        for source, target in _FILES.items():
            path = root / Template(target).substitute(words)
            path.parent.mkdir(parents=True, exist_ok=True)
            text = (Path(__file__).parent / "template" / f"{source}.txt").read_text(encoding="utf-8")
            path.write_text(Template(text).substitute(words), encoding="utf-8")
    print(f"Wrote {folder}. Next:\n  pip install -e {folder.resolve()}\n  splice conform {name}")
