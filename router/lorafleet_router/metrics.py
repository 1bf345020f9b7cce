"""Records how requests end: metrics by digest, canaries' errors, and each name's last error."""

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
class Attempt:
    """One try of a request on one pod."""

    outcome: str = CANCELLED
    message: str = ""
    begun: float = field(default_factory=time.monotonic)
    first_byte: float | None = None


class RequestMetrics:
    """The router's Prometheus metrics, and the errors that canaries and `status` go by."""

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
    def attempt(self, name: str, dest: Destination, pod: str) -> Iterator[Attempt]:
        """Gives an `Attempt` for the block to fill in, and records it at the end."""
        attempt = Attempt()
        try:
            yield attempt
        finally:
            now = time.monotonic()
            self._expiry.touch((name, dest.digest))
            self._requests.labels(name, dest.digest, attempt.outcome).inc()
            if attempt.outcome == OK and (dest.trial or dest.canary):
                self._first_byte.labels(name, dest.digest).observe(
                    (attempt.first_byte or now) - attempt.begun
                )
                self._whole.labels(name, dest.digest).observe(now - attempt.begun)
            if attempt.outcome in (ENGINE_ERROR, FAILED, POD_LOST):
                when = timestamp()
                self.last_errors[name] = LastError(
                    time=when, reason=attempt.outcome, message=f"{pod}: {attempt.message}"
                )
            if attempt.outcome == ENGINE_ERROR and dest.trial:
                self.canary_errors[dest.trial] += 1
                self._on_canary_error(name)

    def prune(self, table: Mapping[str, Destination]) -> None:
        """Forgets the names, versions and canaries that are no longer in the table."""
        table = dict(table)
        trials = {dest.canary.trial for dest in table.values() if dest.canary}
        self.canary_errors = Counter({t: n for t, n in self.canary_errors.items() if t in trials})
        self.last_errors = {name: e for name, e in self.last_errors.items() if name in table}
        current = {
            (name, v.digest) for name, dest in table.items() for v in (dest, dest.canary) if v
        }
        for name, digest in self._expiry.take_expired(current):
            for metric in (self._requests, self._first_byte, self._whole):
                metric.remove_by_labels({"model": name, "digest": digest})
