"""Describes the whole fleet for `lorafleet status`, which can reach a router and no pod."""

from collections.abc import Mapping

from fastapi import APIRouter, Response

from lorafleet_fleet import pools
from lorafleet_fleet.admin.client import AdminClient
from lorafleet_fleet.admin.messages import Activity, Inventory
from lorafleet_fleet.admin.overview import (
    AdapterView,
    Holder,
    InvalidManifest,
    LastError,
    Overview,
    PodView,
    RouterView,
)
from lorafleet_fleet.cluster.state import Cluster, PodInfo
from lorafleet_fleet.resource import PROGRESS, LoraAdapter
from lorafleet_fleet.serving.web import ApiError
from lorafleet_router.directory import Directory


def add_overview_routes(
    routes: APIRouter, cluster: Cluster, directory: Directory, admin: AdminClient
) -> None:
    """Adds /overview, and the /view of one name that it collects from every router."""

    @routes.get("/view")
    async def view(name: str) -> RouterView:
        found = RouterView(last_error=directory.metrics.last_errors.get(name))
        if dest := directory.table.get(name):
            found.digest, found.pods = dest.digest, len(directory.balancer.holders(dest))
            if canary := dest.canary:
                found.canary_digest, found.canary_percent = canary.digest, canary.percent
                found.canary_errors = directory.metrics.canary_errors[canary.trial or ""]
        return found

    @routes.get("/overview")
    async def overview(name: str | None = None) -> Response:
        directory.require_ready()
        known = sorted(cluster.pods.values(), key=lambda p: (p.pool or "", p.name))
        pods, routers = [p for p in known if p.pool], [p for p in known if not p.pool]
        inventories = dict(directory.inventories)
        activity = await admin.get_all(pods, "/activity", Activity)
        adapters = sorted(cluster.adapters.values(), key=lambda adapter: adapter.title)
        if name is None:
            views = [_adapter(adapter) for adapter in adapters]
        else:
            adapter = _named(name, adapters)
            served = adapter.status.served_name or adapter.wanted_name
            seen = await admin.get_all(routers, "/view", RouterView, name=served)
            views = [one := _adapter(adapter)]
            one.holders = _holders(adapter, inventories, activity)
            one.routers = [
                seen.get(router, RouterView(reachable=False)).model_copy(
                    update={"name": router.name}
                )
                for router in routers
            ]
            one.last_error = _last_error(adapter, one.routers)
        groups = pools.group(inventories).values()
        excluded = {pod: parts for pool in groups for pod, parts in pool.excluded.items()}
        states = [_pod(p, excluded.get(p), inventories.get(p), activity.get(p)) for p in pods]
        invalid = [InvalidManifest(file=f, message=p) for f, p in sorted(cluster.invalid.items())]
        whole = Overview(adapters=views, pods=states, invalid_manifests=invalid or None)
        body = whole.model_dump_json(by_alias=True, exclude_none=True)
        return Response(body, media_type="application/json")


def _named(name: str, adapters: list[LoraAdapter]) -> LoraAdapter:
    found = [adapter for adapter in adapters if adapter.title == name]
    found += [adapter for adapter in adapters if adapter.status.served_name == name]
    found += [adapter for adapter in adapters if adapter.wanted_name == name]
    if not found:
        raise ApiError(404, "model_not_found", f"no LoraAdapter has or serves the name {name}.")
    return found[0]


def _adapter(adapter: LoraAdapter) -> AdapterView:
    status = adapter.status
    return AdapterView(
        name=adapter.title,
        served_name=status.served_name or adapter.wanted_name,
        pool=status.pool or adapter.spec.pool,
        up_to_date=status.observed_generation == adapter.generation,
        status=status.redacted(),
    )


def _holders(
    adapter: LoraAdapter,
    inventories: Mapping[PodInfo, Inventory],
    activity: Mapping[PodInfo, Activity],
) -> list[Holder]:
    status = adapter.status
    return [
        Holder(
            pod=pod.name,
            digest=digest,
            pinned=digest not in report.cached,
            tier="memory" if digest in report.usage.in_memory else "disk",
        )
        for digest in dict.fromkeys([status.digest, status.canary and status.canary.digest])
        for pod, report in activity.items()
        if digest
        and (digest in report.cached or (pod in inventories and digest in inventories[pod].pins))
    ]


def _last_error(adapter: LoraAdapter, routers: list[RouterView]) -> LastError | None:
    """What keeps it from being Ready, or else the latest request that a pod failed."""
    ready = adapter.status.condition("Ready")
    if ready and ready.status == "False" and ready.reason not in PROGRESS:
        return LastError(
            time=ready.last_transition_time, reason=ready.reason, message=ready.message
        )
    errors = [router.last_error for router in routers if router.last_error]
    return max(errors, key=lambda error: error.time, default=None)


def _pod(
    pod: PodInfo, differs: list[str] | None, inventory: Inventory | None, activity: Activity | None
) -> PodView:
    view = PodView(name=pod.name, pool=pod.pool or "", node=pod.node, state="Unreachable")
    if pod.leaving:
        view.state = "Leaving"
    elif inventory and activity:
        view.state, view.differs = "OtherBase" if differs else "Serving", differs
    if inventory and activity:
        view.base, view.disk_bytes_free = inventory.base.served_name, inventory.free_bytes
        view.lossy, view.slow_paths = inventory.base.lossy, inventory.slow_paths or None
        view.pinned, view.cached = len(inventory.pins), len(activity.cached)
        view.requests, view.in_memory = activity.requests, len(activity.usage.in_memory)
        view.adapter_bytes_used = activity.usage.adapter_bytes_used
        view.adapter_bytes = activity.usage.adapter_bytes
    return view
