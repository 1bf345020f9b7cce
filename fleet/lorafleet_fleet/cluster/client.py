"""Logging in to the Kubernetes API server, and calling it with plain JSON."""

import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import kubernetes

from lorafleet_adapters.workers.threads import in_own_thread
from lorafleet_fleet import resource
from lorafleet_fleet.serving.lifecycle import StartupError

Body = Mapping[str, Any]  # an object or a list, as the API server gives it

LEASE_API_VERSION = "coordination.k8s.io/v1"
REQUEST_SECONDS = 30
PAGE_SIZE = 250
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def log_in(namespace: str | None) -> str:
    """Loads the pod's or the user's credentials, and returns the namespace to work in."""
    try:
        kubernetes.config.load_incluster_config()
        return namespace or _OWN_NAMESPACE.read_text().strip()
    except kubernetes.config.ConfigException:
        pass
    try:
        kubernetes.config.load_kube_config()
    except kubernetes.config.ConfigException as error:
        message = f"no cluster to reach ({error}). Set KUBECONFIG, or try `lorafleet up`."
        raise StartupError(message) from error
    _, current = kubernetes.config.list_kube_config_contexts()
    return namespace or str(current["context"].get("namespace", "default"))


def request(method: Callable[..., Any], *arguments: object, **options: object) -> Body:
    """Calls a method of the Kubernetes client, and blocks until it has the reply's JSON.

    Building the client's own models would cost more than the call.
    """
    reply = method(*arguments, **options, _preload_content=False, _request_timeout=REQUEST_SECONDS)
    body: Body = json.loads(reply.data)
    return body


async def request_in_thread(
    method: Callable[..., Any], *arguments: object, **options: object
) -> Body:
    """Makes a `request` in a thread of its own, so that it never queues behind status writes."""
    return await in_own_thread(functools.partial(request, method, *arguments, **options))


def adapters_path(namespace: str) -> tuple[str, str, str, str]:
    """The arguments that point a `CustomObjectsApi` method at a namespace's adapters."""
    return resource.GROUP, resource.VERSION, namespace, resource.PLURAL


def leases_path(namespace: str) -> tuple[str, ...]:
    """The arguments that point a `CustomObjectsApi` method at a namespace's Leases."""
    return *LEASE_API_VERSION.split("/"), namespace, "leases"


def version_of(body: Body) -> int:
    """The resource version of an object or a list."""
    return int(body["metadata"]["resourceVersion"])


def cause_of(error: Exception) -> str:
    """A failed call's cause, for the log. It omits the reply, which may quote what was sent."""
    return str(getattr(error, "reason", None) or type(error).__name__)
