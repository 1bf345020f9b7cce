"""Who has which keys, kept up one owner at a time."""

from collections.abc import Collection, Hashable, Iterable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class Index(Generic[K]):
    def __init__(self) -> None:
        self._keys: dict[str, tuple[K, ...]] = {}
        self._owners: dict[K, dict[str, None]] = {}

    def put(self, owner: str, keys: Iterable[K]) -> tuple[K, ...]:
        """Gives the owner these keys and no others. Returns them, with those that it had."""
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
        return self._owners.get(key, ())

    def all_owners(self) -> list[str]:
        return list(self._keys)

    def __contains__(self, key: object) -> bool:
        return key in self._owners
