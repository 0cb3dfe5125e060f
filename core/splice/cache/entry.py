"""The file that holds a model's plans for one key.

Format 1 is three lines: `splice-plans 1`; the XXH3-128 of the third; and a JSON object with the fields of `Entry`.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash

from splice.cache.packs import Damaged, Place

SUFFIX = ".plan"
_MAGIC = b"splice-plans 1"


class Record(NamedTuple):
    """One plan."""

    text: str
    """Its plain value, encoded."""
    blocks: Sequence[Place]


class Entry(NamedTuple):
    key: str
    external: Mapping[str, str]
    """The digest of each file of external data, by its location."""
    model: str
    """The name of the model that it was made from, for `splice cache`."""
    providers: Sequence[str]
    signature: str
    """Its plain value, encoded."""
    records: Mapping[str, Record]
    """The plans by their requests, the newest last."""

    def file_name(self) -> str:
        variant = xxhash.xxh3_128_hexdigest(json.dumps(sorted(self.external.items())).encode())
        return f"{self.key}-{variant}{SUFFIX}"

    def packs(self) -> set[str]:
        return {place.pack for record in self.records.values() for place in record.blocks}

    def serialized(self) -> bytes:
        content = json.dumps(self._asdict(), separators=(",", ":")).encode()
        return b"\n".join([_MAGIC, xxhash.xxh3_128_hexdigest(content).encode(), content])


def read_entry(path: Path) -> Entry:
    """Raises OSError or Damaged."""
    magic, _, rest = path.read_bytes().partition(b"\n")
    digest, _, content = rest.partition(b"\n")
    if magic != _MAGIC or digest != xxhash.xxh3_128_hexdigest(content).encode():
        raise Damaged(f"{path} is damaged, or of another format")
    entry = Entry(**json.loads(content))
    if entry.file_name() != path.name:
        raise Damaged(f"{path} was stored under another name")
    records = {name: Record(text, [Place(*each) for each in blocks]) for name, (text, blocks) in entry.records.items()}
    return entry._replace(records=records)
