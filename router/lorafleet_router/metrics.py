"""How requests have ended: the metrics by digest, canaries' errors, and each name's last error."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import prometheus_client as prometheus

from lorafleet_fleet.admin.overview import LastError
from lorafleet_fleet.resource import timestamp
from lorafleet_fleet.serving.metrics import SECONDS, Expiry
from lorafleet_router.table import Destination

OK, REFUSED, CANCELLED = "ok", "refused", "cancelled"
ENGINE_ERROR, FAILED, POD_LOST = "engine_error", "failed", "pod_lost"


@dataclass
class Entry:
    """One try on one pod."""

    outcome: str = CANCELLED
    message: str = ""
    begun: float = field(default_factory=time.monotonic)
    first_byte: float | None = None


class RequestMetrics:
    def __init__(self, on_canary_error: Callable[[str], None]) -> None:
        self.canary_errors: Counter[str] = Counter()  # by trial
        self.last_errors: dict[str, LastError] = {}  # by name
        self._on_canary_error = on_canary_error
        self.registry = registry = prometheus.CollectorRegistry()
        self._expiry: Expiry[tuple[str, str]] = Expiry()
        self.unserved = prometheus.Counter(
            "lorafleet_requests_unserved", "Requests that no pod answered.", registry=registry
        )
        labels = ["model", "digest"]
        self._requests = prometheus.Counter(
            "lorafleet_requests", "Tries on a pod.", [*labels, "outcome"], registry=registry
        )
        self._first_byte, self._whole = (
            prometheus.Histogram(
                f"lorafleet_canary_{name}_seconds",
                f"Time to the {what} byte, for both versions of a model that has a canary.",
                labels,
                buckets=SECONDS,
                registry=registry,
            )
            for name, what in (("first_byte", "first"), ("request", "last"))
        )

    @contextlib.contextmanager
    def entry(self, name: str, to: Destination, pod: str) -> Iterator[Entry]:
        entry = Entry()
        try:
            yield entry
        finally:
            now = time.monotonic()
            self._expiry.touch((name, to.digest))
            self._requests.labels(name, to.digest, entry.outcome).inc()
            if entry.outcome == OK and (to.trial or to.canary):
                self._first_byte.labels(name, to.digest).observe(
                    (entry.first_byte or now) - entry.begun
                )
                self._whole.labels(name, to.digest).observe(now - entry.begun)
            if entry.outcome in (ENGINE_ERROR, FAILED, POD_LOST):
                when = timestamp()
                self.last_errors[name] = LastError(
                    time=when, reason=entry.outcome, message=f"{pod}: {entry.message}"
                )
            if entry.outcome == ENGINE_ERROR and to.trial:
                self.canary_errors[to.trial] += 1
                self._on_canary_error(name)

    def keep_only(self, table: Mapping[str, Destination]) -> None:
        table = dict(table)
        trials = {to.canary.trial for to in table.values() if to.canary}
        self.canary_errors = Counter({t: n for t, n in self.canary_errors.items() if t in trials})
        self.last_errors = {name: e for name, e in self.last_errors.items() if name in table}
        current = {(name, v.digest) for name, to in table.items() for v in (to, to.canary) if v}
        for name, digest in self._expiry.take_expired(current):
            for metric in (self._requests, self._first_byte, self._whole):
                metric.remove_by_labels({"model": name, "digest": digest})
