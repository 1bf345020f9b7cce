"""What every process's /metrics shares."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Container, Hashable, Iterable
from typing import Generic, TypeVar

import prometheus_client as prometheus
from fastapi import FastAPI, Response
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

K = TypeVar("K", bound=Hashable)
Gauges = Callable[[], Awaitable[Iterable[Metric]]]

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_KEPT_SECONDS = 600

prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]


def add_metrics_route(app: FastAPI, registry: prometheus.CollectorRegistry, now: Gauges) -> None:
    """Serves /metrics. `now` reads gauges from the process's state, on its event loop."""
    snapshot = _Snapshot()
    registry.register(snapshot)
    prometheus.ProcessCollector(registry=registry)

    @app.get("/metrics")
    async def metrics() -> Response:
        snapshot.metrics = list(await now())
        text = await asyncio.to_thread(prometheus.generate_latest, registry)
        return Response(text, media_type="text/plain; version=0.0.4")


class _Snapshot(Collector):
    metrics: Iterable[Metric] = ()

    def collect(self) -> Iterable[Metric]:
        return self.metrics


class Expiry(Generic[K]):
    """Tells when to drop a metric's series: ten minutes after its label was last current.

    The delay lets its last value be scraped.
    """

    def __init__(self) -> None:
        self._seen: dict[K, float] = {}

    def touch(self, key: K) -> None:
        """Marks a key as in use now."""
        self._seen[key] = time.monotonic()

    def take_expired(self, current: Container[K]) -> list[K]:
        """Marks the `current` keys as in use, and returns and forgets those that have expired."""
        now = time.monotonic()
        self._seen = {key: now if key in current else seen for key, seen in self._seen.items()}
        expired = [key for key, seen in self._seen.items() if now - seen > _KEPT_SECONDS]
        for key in expired:
            del self._seen[key]
        return expired
