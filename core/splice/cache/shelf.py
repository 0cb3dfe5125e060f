"""One session's entry in the cache: find it, read its plans, and write it anew with more."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from splice.cache import folder, packs
from splice.cache.entry import SUFFIX, Entry, Record, read_entry
from splice.cache.keys import Keys
from splice.cache.packs import Damaged, NewPack, Place
from splice.cache.plain import Block, decoded, encoded
from splice.cache.plans import CHOICE, State, main_request, request_name, signature_from, signature_state
from splice.errors import InvalidArgument, SpliceError
from splice.model.files import ModelFiles
from splice.runtime.ports import Signature
from splice.system.files import atomic_write
from splice.system.imports import imported
from splice.system.log import Log
from splice.system.wording import size_text

MAX_PLANS = 16  # In one entry.

Encoded = tuple[str, list[Block]]


class Shelf:
    """If `portable`, the entry is one of those that `splice compile` makes for other machines."""

    def __init__(self, root: Path, keys: Keys, files: ModelFiles, portable: bool, log: Log) -> None:
        self.keys, self._root, self._files, self._portable, self._log = keys, root, files, portable, log
        self._existing = next(each for each in (root, *root.parents) if os.path.exists(each) or each == each.parent)
        self._limit = folder.size_limit()
        self._home = root / (folder.COMPILED if portable else folder.PLANS)
        self._trusted = [each for each in (root / folder.PLANS, root / folder.COMPILED) if self._is_trusted(each)]
        self._packs: dict[str, Block] = {}
        self._damaged: set[str] = set()
        self._entry = next(self._matching(), None)

    def has_entry(self) -> bool:
        return self._entry is not None

    def signature(self) -> Signature | None:
        return self._entry and signature_from(decoded(self._entry.signature))

    def state(self, request: str) -> State | None:
        """The plan that is stored for the request, if its arrays are whole."""
        record = self._entry and self._entry.records.get(request)
        if not record:
            return None
        try:
            return decoded(record.text, [self._block(place) for place in record.blocks])
        except (OSError, Damaged) as error:
            self._log(logging.INFO, f"A stored plan cannot be used: {error}.")
            return None

    def write(self, signature: Signature, providers: list[str], plans: Mapping[str, Encoded]) -> None:
        """Store the plans, by their requests, beside those that the entry has. Raises SpliceError or OSError."""
        self._make_home()
        kept = {
            request: record
            for request, record in (self._entry.records.items() if self._entry else ())
            if all(map(self._is_at_hand, {place.pack for place in record.blocks}))
        }
        places = {place.digest: place for record in kept.values() for place in record.blocks}
        digests = {request: list(map(packs.digest_of, blocks)) for request, (_, blocks) in plans.items()}
        pairs = (pair for request, (_, blocks) in plans.items() for pair in zip(digests[request], blocks, strict=True))
        pack = NewPack({digest: block for digest, block in pairs if digest not in places})
        places |= pack.places
        new = {
            request: Record(text, [places[each] for each in digests[request]]) for request, (text, _) in plans.items()
        }
        main = request_name(main_request(signature))
        entry = Entry(
            key=self.keys.portable[0] if self._portable else self.keys.own,
            external={location: self._files.digest(location) for location in self._files.used},
            model=self._files.full_name,
            providers=providers,
            signature=encoded(signature_state(signature))[0],
            records=_newest({request: each for request, each in kept.items() if request not in new} | new, main),
        )
        if self._entry and entry.records == self._entry.records and not pack.places:
            return
        self._store(entry, pack)
        self._entry = entry

    def _store(self, entry: Entry, pack: NewPack) -> None:
        data, mode = entry.serialized(), 0o644 if self._portable else 0o600
        blocks = {place for record in entry.records.values() for place in record.blocks}
        size = len(data) + sum(place.size for place in blocks)
        if not self._portable and size > self._limit:
            raise InvalidArgument(f"It takes {size_text(size)}, which is more than {folder.LIMIT_VARIABLE} allows.")
        self._files.check()
        if pack.places and not pack.is_in(self._home):
            if not self._portable and pack.size > imported("shutil").disk_usage(self._home).free // 2:
                raise InvalidArgument(f"It would take more than half of the space that is free in {self._home}.")
            pack.write(self._home, mode, durable=self._portable)
        self._damaged.discard(pack.name)
        with atomic_write(self._home / entry.file_name(), mode=mode, durable=self._portable) as file:
            file.write(data)
        if not self._portable:
            for name in (*entry.packs(), entry.file_name()):
                folder.touch(self._home / name)
            folder.evict(self._root, self._limit)

    def _make_home(self) -> None:
        # Only what was missing at the start is made, so a temporary folder that has been removed stays so.
        for missing in reversed(self._home.parents[: self._home.parents.index(self._existing)]):
            missing.mkdir(exist_ok=True)
        self._home.mkdir(0o755 if self._portable else 0o700, exist_ok=True)
        if reason := folder.distrust(self._home):
            raise InvalidArgument(f"Code is not stored there, since {reason}. Choose another folder.")
        if self._home not in self._trusted:
            self._trusted = [self._home, *self._trusted]

    def _is_trusted(self, place: Path) -> bool:
        if self._portable and place != self._home:
            return False
        with contextlib.suppress(OSError):
            if not (reason := folder.distrust(place)):
                return True
            self._log(logging.WARNING, f"The plans in one folder are not used: {reason}. Choose another cache_dir.")
        return False

    def _matching(self) -> Iterator[Entry]:
        """The entries that are whole, and whose external data is this model's."""
        for place in self._trusted:
            keys = (
                [self.keys.own] if place.name == folder.PLANS else self.keys.portable[: 1 if self._portable else None]
            )
            try:
                names = [name for name in os.listdir(place) if name.endswith(SUFFIX)]
            except OSError:
                continue
            for path in (place / name for key in keys for name in names if name.startswith(key)):
                try:
                    entry = read_entry(path)
                except (OSError, Damaged) as error:
                    self._log(logging.INFO, f"A stored plan cannot be used: {error}.")
                    continue
                if self._has_external_data(entry):
                    self._used(path)
                    yield entry

    def _has_external_data(self, entry: Entry) -> bool:
        try:
            for location in entry.external:
                self._files.external(location, "")
            return all(self._files.digest(location) == digest for location, digest in entry.external.items())
        except SpliceError:  # Loading the model will say what is wrong.
            return False

    def _block(self, place: Place) -> Block:
        if place.pack not in self._packs:
            path = self._path(place.pack)
            try:
                self._packs[place.pack] = packs.opened(path)
            except Damaged:
                self._damaged.add(place.pack)
                raise
            self._used(path)
        return self._packs[place.pack][place.offset : place.offset + place.size]

    def _path(self, pack: str) -> Path:
        return next((path for place in self._trusted if (path := place / pack).exists()), self._home / pack)

    def _is_at_hand(self, pack: str) -> bool:
        return pack not in self._damaged and self._path(pack).exists()

    def _used(self, path: Path) -> None:
        if path.parent.name == folder.PLANS:
            folder.touch(path)


def _newest(records: Mapping[str, Record], main: str) -> dict[str, Record]:
    """As many of the records as an entry holds."""
    choices = [request for request in records if request.startswith(CHOICE)]
    others = [request for request in records if request != main and request not in choices]
    dropped = [*others[: max(len(records) - len(choices) - MAX_PLANS, 0)], *choices[:-MAX_PLANS]]
    return {request: record for request, record in records.items() if request not in dropped}
