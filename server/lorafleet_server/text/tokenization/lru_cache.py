"""A cache of things that take seconds to make, for many threads."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")


class LruCache(Generic[T]):
    """Keeps the most recently used. Threads that want the same one share it; no other waits."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._made: OrderedDict[Hashable, Future[T]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        mine: Future[T] = Future()
        with self._lock:
            self._made[key] = shared = self._made.pop(key, mine)
            if len(self._made) > self._most:
                self._made.popitem(last=False)
        if shared is mine:
            try:
                mine.set_result(make())
            except BaseException as error:
                with self._lock:
                    self._made.pop(key, None)
                mine.set_exception(error)
        return shared.result()
