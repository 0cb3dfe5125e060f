"""A decoder as a function from a sequence of tokens to the logits of the next."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from splice.generate.caches import Cache
from splice.generate.folder import Folder
from splice.generate.ports import Ports

CHUNK = 2048
"""The most tokens of a prompt in one run, which bounds the run's working memory."""


class Decoder:
    """The cache only saves work: `logits` depends on its argument alone. For one thread at a time."""

    def __init__(self, ports: Ports, cache: Cache, folder: Folder) -> None:
        self.ports, self._cache = ports, cache
        self._rope_switch = folder.rope_switch
        # Optimum traced a merged model's branch with a past for one token. Given more, it may mask none of them.
        self._merged = "use_cache_branch" in ports.types
        # The cache holds the first `_length` tokens of this list, which is the last caller's own.
        self._tokens: list[int] = []
        self._length = 0

    def logits(self, tokens: list[int]) -> NDArray[Any]:
        """The logits of the token after these. The caller may append to the list, and change it in no other way."""
        length, total = self._length, len(tokens)
        start = self._reusable(tokens)
        self._length = 0  # A run that fails or is interrupted may leave anything in the cache.
        if not start or (start < length and not self._cache.rewind(length, start)):
            self._cache.clear()
            start = 0
        self._cache.reserve(start, total)
        while True:
            end = self._end_of_run(start, total)
            logits = self._cache.run(self.ports.feeds(tokens[start:end], start))
            if end == total:
                break
            start = end
        self._tokens = tokens
        self._length = total
        return logits[0, -1]

    def _reusable(self, tokens: list[int]) -> int:
        """How many of the tokens need not be run again. The last one always is, for its logits."""
        total = len(tokens)
        common = min(self._length, total - 1)
        if tokens is not self._tokens:
            common = next((i for i in range(common) if tokens[i] != self._tokens[i]), common)
        other_table = self._uses_long_table(total) != self._uses_long_table(self._length)
        if other_table or not self.ports.states or (self._merged and total - common > 1):
            return 0
        return common

    def _end_of_run(self, start: int, total: int) -> int:
        if self.ports.single_token:
            return start + 1
        if self._merged or not self.ports.states:
            return total
        end = min(start + CHUNK, total)
        if self._rope_switch and self._uses_long_table(total):  # Every run must see a length that chooses that table.
            return max(end, self._rope_switch + 1)
        return end

    def _uses_long_table(self, length: int) -> bool:
        """LongRoPE turns keys by one of two tables, chosen by the length at that time. A cache must not mix them."""
        return self._rope_switch is not None and length > self._rope_switch
