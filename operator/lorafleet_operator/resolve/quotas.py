"""Each namespace's quota of adapters and bytes. What is being served is never taken away."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_fleet.resource import LoraAdapter
from lorafleet_fleet.tenants import Tenancy
from lorafleet_operator.version import Target, Version, same_files, served_versions
from lorafleet_operator.work_queue import WorkQueue

_REMEDY = "Delete another LoraAdapter, or ask for a larger quota."


class Quotas:
    """Counts what each namespace uses, and queues refused objects again when room is freed."""

    def __init__(self, tenancy: Tenancy, queue: WorkQueue) -> None:
        self._tenancy = tenancy
        self._queue = queue
        self._charges: dict[str, tuple[str, int]] = {}  # by UID: its namespace and its bytes
        self._adapters: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()
        self._refused: dict[str, dict[str, None]] = defaultdict(dict)

    def count_if_serving(self, adapter: LoraAdapter) -> None:
        """Counts an object that serves already, so that it comes before any that is admitted."""
        if adapter.status.digest and adapter.uid not in self._charges:
            self._set_charge(adapter, _size(served_versions(adapter)))

    def admit(self, adapter: LoraAdapter) -> Refusal | None:
        """Counts a new object, or refuses it if its namespace has its quota of adapters."""
        if adapter.uid in self._charges:
            return None
        limit = self._tenancy.of(adapter.namespace).quota.adapters
        if limit is not None and self._adapters[adapter.namespace] >= limit:
            return self._refuse(adapter, f"its quota of {limit:,} adapters is used up")
        self._set_charge(adapter, 0)
        return None

    def fit(self, adapter: LoraAdapter, targets: list[Target]) -> list[Target]:
        """The targets, with a refusal for each new version that has no room.

        A version that is being replaced is not counted beside its successor.
        """
        if (limit := self._byte_limit(adapter)) is None:
            return targets
        others = self._bytes[adapter.namespace] - self._charges[adapter.uid][1]
        served, fitted = served_versions(adapter), list[Target]()
        for target in targets:
            size = _peak_size(served, [*fitted, target])
            is_new = isinstance(target, Version) and not any(same_files(target, v) for v in served)
            if is_new and others + size > limit and size > _size(served):
                problem = f"this needs {size:,} bytes, and its quota of {limit:,} has too few left"
                target = self._refuse(adapter, problem)
            fitted.append(target)
        return fitted

    def charge(self, adapter: LoraAdapter, targets: Sequence[Target]) -> None:
        """Charges an object for what it serves and for the targets that it is left with."""
        if adapter.uid in self._charges and self._byte_limit(adapter) is not None:
            self._set_charge(adapter, _peak_size(served_versions(adapter), targets))

    def forget(self, uid: str) -> None:
        """Frees what a deleted object was charged."""
        if uid in self._charges:
            namespace, size = self._charges.pop(uid)
            self._adapters[namespace] -= 1
            self._bytes[namespace] -= size
            self._requeue_refused(namespace)

    def _byte_limit(self, adapter: LoraAdapter) -> int | None:
        tenant = self._tenancy.listed.get(adapter.namespace)
        return tenant.quota.bytes if tenant else None

    def _set_charge(self, adapter: LoraAdapter, size: int) -> None:
        namespace = adapter.namespace
        _, before = self._charges.get(adapter.uid, (namespace, 0))
        self._adapters[namespace] += adapter.uid not in self._charges
        self._bytes[namespace] += size - before
        self._charges[adapter.uid] = namespace, size
        if size < before:
            self._requeue_refused(namespace)

    def _refuse(self, adapter: LoraAdapter, problem: str) -> Refusal:
        self._refused[adapter.namespace][adapter.uid] = None
        message = f"the namespace {adapter.namespace} has no room: {problem}. {_REMEDY}"
        return Refusal(Reason.QUOTA_EXCEEDED, message)

    def _requeue_refused(self, namespace: str) -> None:
        for uid in self._refused.pop(namespace, ()):
            self._queue.add_new(namespace, uid)


def _peak_size(served: Sequence[Version], targets: Sequence[Target]) -> int:
    """The most that it may come to serve. Either version may be replaced, or fail to be."""
    mains, canaries = ([None, *served[n : n + 1], *targets[n : n + 1]] for n in (0, 1))
    return max(map(_size, itertools.product(mains, canaries)))


def _size(targets: Iterable[Target]) -> int:
    return sum({t.digest: t.size_bytes for t in targets if isinstance(t, Version)}.values())
