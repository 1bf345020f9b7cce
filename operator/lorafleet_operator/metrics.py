"""The operator's metrics. No label names an adapter, so they do not grow with the fleet."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterable, Iterator

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily, Metric

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_fleet.resource import LoraAdapter
from lorafleet_fleet.serving.metrics import SECONDS

registry = prometheus.CollectorRegistry()

passes = prometheus.Histogram(
    "lorafleet_reconcile_seconds",
    "Passes over what has changed.",
    buckets=(0.001, 0.005, *SECONDS[:9]),
    registry=registry,
)
_fetches = prometheus.Counter(
    "lorafleet_fetches", "Fetches with their validation.", ["outcome"], registry=registry
)
_fetch_seconds = prometheus.Histogram(
    "lorafleet_fetch_seconds", "Of those that succeeded.", buckets=SECONDS, registry=registry
)
for _outcome in ("ok", Reason.SOURCE_UNAVAILABLE):  # or a rate would miss the first
    _fetches.labels(_outcome)


@contextlib.contextmanager
def fetching() -> Iterator[None]:
    """Counts and times the block as one fetch."""
    begun = time.monotonic()
    try:
        yield
    except Refusal as refusal:
        _fetches.labels(refusal.reason).inc()
        raise
    _fetches.labels("ok").inc()
    _fetch_seconds.observe(time.monotonic() - begun)


async def of_objects(adapters: Iterable[LoraAdapter]) -> list[Metric]:
    """The gauges that count objects by state, and their missing replicas."""
    counts: Counter[tuple[str, ...]] = Counter()
    missing = 0
    for adapter in adapters:
        status, ready = adapter.status, adapter.status.condition("Ready")
        flags = (str(status.holds(kind)).lower() for kind in ("Available", "Stalled"))
        counts[adapter.spec.pool, ready.reason if ready else "Fetching", *flags] += 1
        if status.digest:
            missing += max(0, status.desired_replicas - status.ready_replicas)
    labels = ["pool", "reason", "available", "stalled"]
    objects = GaugeMetricFamily("lorafleet_adapters", "LoraAdapter objects.", labels=labels)
    for values, count in counts.items():
        objects.add_metric(values, count)
    return [
        objects,
        GaugeMetricFamily("lorafleet_replicas_missing", "Of served versions.", missing),
    ]
