"""A cache of things that take seconds to make, for many threads."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")


class LruCache(Generic[T]):
    """Unlike `functools.lru_cache`, it builds a value once however many threads want it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[Hashable, Future[T]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """The value for a key, built by `make` if need be. Only threads with that key wait."""
        mine: Future[T] = Future()
        with self._lock:
            self._entries[key] = shared = self._entries.pop(key, mine)
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)
        if shared is mine:
            try:
                mine.set_result(make())
            except BaseException as error:
                with self._lock:
                    self._entries.pop(key, None)
                mine.set_exception(error)
        return shared.result()
