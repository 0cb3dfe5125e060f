"""The JSON files that lie beside a model."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from splice.errors import InvalidModel, NoSuchFile
from splice.system.text import encoding_of

_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}


@dataclass(frozen=True)
class Settings:
    """An object of a JSON file. A key whose value is null counts as absent."""

    path: Path
    values: Mapping[str, Any]

    @staticmethod
    def read(path: Path) -> Settings:
        """The file's settings, which are empty if there is no such file."""
        try:
            values = json.loads(read_text(path)) if path.exists() else {}
        except (ValueError, RecursionError) as error:
            raise InvalidModel(f"{path} is not valid JSON: {error}. Mend it, or fetch it again.") from None
        if not isinstance(values, dict):
            raise InvalidModel(f"{path} must hold a JSON object. Mend it, or fetch it again.")
        return Settings(path, values)

    def get(self, kind: type, *keys: str, default: Any = None) -> Any:
        """The value of the first of the keys that is present, which must be of that kind."""
        for key in keys:
            value = self.values.get(key)
            if type(value) is kind or (kind is float and type(value) is int):
                return value
            if value is not None:
                raise self.wrong(key, _KINDS[kind])
        return default

    def size(self, *keys: str) -> int | None:
        """The value of the first of the keys that is present, which must be a positive whole number."""
        for key in keys:
            size: int | None = self.get(int, key)
            if size is not None:
                if size < 1:
                    raise self.wrong(key, "at least 1")
                return size
        return None

    def section(self, *keys: str) -> Settings:
        return Settings(self.path, self.get(dict, *keys, default={}))

    def wrong(self, key: str, wanted: str) -> InvalidModel:
        return InvalidModel(f"In {self.path}, {key!r} must be {wanted}, but is {self.values[key]!r:.80}.")


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(encoding_of(data))
    except OSError as error:
        raise NoSuchFile(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise InvalidModel(f"{path} is not Unicode text ({error}). Save it as UTF-8.") from None
