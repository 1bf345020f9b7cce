"""Holds each namespace to its `concurrentRequests`. A router counts only its own requests."""

from collections import Counter
from collections.abc import Collection

from starlette.types import ASGIApp, Receive, Scope, Send

from lorafleet_fleet.serving.web import ApiError
from lorafleet_fleet.tenants import Tenancy

_TAKEN = "lorafleet.quota"


class Quotas:
    """Counts the requests in flight for each namespace."""

    def __init__(self, tenancy: Tenancy) -> None:
        self._tenancy = tenancy
        self._running: Counter[str] = Counter()

    def take(self, scope: Scope, namespaces: Collection[str]) -> None:
        """Counts the request against each of the namespaces, or raises a 429."""
        for namespace in sorted(namespaces):
            most = self._tenancy.of(namespace).quota.concurrent_requests
            if most is not None and self._running[namespace] >= most:
                message = (
                    f"The namespace {namespace} is at its quota of {most} concurrent requests. "
                    "Try again when one has ended."
                )
                raise ApiError(429, "QuotaExceeded", message)
        self._running.update(namespaces)
        scope[_TAKEN].extend(namespaces)

    def releasing(self, app: ASGIApp) -> ASGIApp:
        """Middleware that gives back what `take` took, once the whole reply has been sent."""

        async def release_after(scope: Scope, receive: Receive, send: Send) -> None:
            taken = scope[_TAKEN] = list[str]()
            try:
                await app(scope, receive, send)
            finally:
                self._running.subtract(taken)

        return release_after
