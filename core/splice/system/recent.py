"""A cache of the few things that were used last."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")


class Recent(Generic[Key, Item]):
    """Unlike `functools.lru_cache` it keeps no function, and so makes no cycle with its owner. It takes no lock."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._items: dict[Key, Item] = {}

    def __len__(self) -> int:
        return len(self._items)

    def get(self, key: Key, make: Callable[[], Item]) -> Item:
        item = self._items[key] if key in self._items else make()
        self.put(key, item)
        return item

    def find(self, key: Key) -> Item | None:
        if key in self._items:
            self.put(key, self._items[key])
        return self._items.get(key)

    def put(self, key: Key, item: Item) -> None:
        self._items.pop(key, None)
        self._items[key] = item
        if len(self._items) > self._size:
            del self._items[next(iter(self._items))]
