"""A session's model, which is parsed only if something needs the graph."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import xxhash

from splice.model.files import ModelArgument, ModelFiles
from splice.options import SessionOptions
from splice.ort.terms.entries import data_folder
from splice.system.defaults import defaults
from splice.system.imports import imported
from splice.system.locks import ForkSafeLock
from splice.system.memory import check_room_to_load

if TYPE_CHECKING:
    from splice.model.source import Source


class Model:
    """It has `files`, unless it was unpickled."""

    def __init__(self, files: ModelFiles | None, options: SessionOptions, source: Source | None = None) -> None:
        self.files, self._options, self._source = files, options, source
        self._seed = defaults.seed
        self._lock = ForkSafeLock()
        self.is_deferred = False
        """Whether a session has opened. If it is parsed after that, its files may have changed meanwhile."""

    @classmethod
    def read(cls, argument: ModelArgument, options: SessionOptions) -> Model:
        return cls(ModelFiles(argument, data_folder(options._entries)), options)

    def source(self) -> Source:
        with self._lock:
            if self._source is None:
                assert self.files
                if self.is_deferred:
                    self.files.check()
                check_room_to_load()
                self._source = imported("splice.model.overrides").as_asked(self.files, self._options, self._seed)
                self.files.release()
            return self._source

    def may_be_stored(self) -> bool:
        """Weights that come from memory may be secret. They are written only to a folder that the options name."""
        options = self._options
        if self.files is None or not self.files.can_be_hashed():
            return False
        return bool(options.cache_dir or (self.files.full_name and not options._weights and not options._files))

    def identity(self) -> Any:
        """A plain value that tells the model, but for its external files, and what the options do to it."""
        assert self.files
        options = self._options
        given = {name: xxhash.xxh3_128_hexdigest(data) for name, data in options._files.items()}
        changes = options._sizes, options._denoted_sizes, options._weights, given
        return [self.files.digest(), [sorted(each.items()) for each in changes], self._seed]
