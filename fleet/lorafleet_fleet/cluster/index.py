"""A secondary index, such as from digests to the objects that use them."""

from collections.abc import Collection, Hashable, Iterable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class Index(Generic[K]):
    """Maps each key to the owners that have it. It is updated one owner at a time."""

    def __init__(self) -> None:
        self._keys: dict[str, tuple[K, ...]] = {}
        self._owners: dict[K, dict[str, None]] = {}

    def put(self, owner: str, keys: Iterable[K]) -> tuple[K, ...]:
        """Replaces an owner's keys. Returns the new keys, and then those that it has lost."""
        old, new = self._keys.pop(owner, ()), tuple(dict.fromkeys(keys))
        if new:
            self._keys[owner] = new
        for key in new:
            self._owners.setdefault(key, {})[owner] = None
        lost = tuple(key for key in old if key not in new)
        for key in lost:
            del self._owners[key][owner]
            if not self._owners[key]:
                del self._owners[key]
        return new + lost

    def owners(self, key: K) -> Collection[str]:
        """The owners that have this key, in the order in which they got it."""
        return self._owners.get(key, ())

    def all_owners(self) -> list[str]:
        """The owners that have any key."""
        return list(self._keys)

    def __contains__(self, key: object) -> bool:
        return key in self._owners
