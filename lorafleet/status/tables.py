"""Renders the overview as tables for a terminal."""

from collections.abc import Iterable, Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from lorafleet_adapters.refusal import printable
from lorafleet_fleet.admin.overview import AdapterView, Overview, PodView, RouterView


def render(overview: Overview) -> Iterator[RenderableType]:
    """The tables and lines to print, in order."""
    heads = "NAME READY POOL REPLICAS RANK SIZE DIGEST CANARY"
    yield _table(heads, map(_adapter, overview.adapters))
    for adapter in overview.adapters:
        if adapter.holders is not None:
            yield from _details(adapter)
        elif (ready := adapter.status.condition("Ready")) and ready.status == "False":
            yield Text(printable(f"{adapter.name}: {ready.message}"), "yellow")
        for warning in adapter.status.warnings:
            yield Text(printable(f"{adapter.name}: warning: {warning}"), "yellow")
    for manifest in overview.invalid_manifests or ():
        yield Text(printable(f"InvalidManifest: {manifest.message}"), "red")
    yield ""
    heads = "POD POOL STATE REQUESTS PINNED CACHED IN-MEMORY MEMORY DISK-FREE BASE"
    yield _table(heads, map(_pod, overview.pods))
    for pool, flag in sorted({(pod.pool, pod.lossy) for pod in overview.pods if pod.lossy}):
        line = f'Pool "{pool}" has pods with {flag}, which is lossy.'
        yield Text(printable(line), "yellow")
    for pod in overview.pods:
        if pod.slow_paths:
            line = f"{pod.name}: slow path: it runs without {', '.join(pod.slow_paths)}."
            yield Text(printable(f"{line} Its log says why."), "yellow")


def _details(adapter: AdapterView) -> Iterator[RenderableType]:
    status = adapter.status
    roles = {status.canary and status.canary.digest: "canary", status.digest: "serving"}
    versions = {v.digest: v for v in (status.canary, *status.history) if v}
    yield ""
    yield _table(
        "VERSION ROLE REVISION SOURCE",
        (
            (digest, roles.get(digest, "past"), version.revision, version.source.uri)
            for digest, version in versions.items()
        ),
    )
    yield ""
    yield _table(
        "HOLDER DIGEST COPY TIER",
        (
            (
                holder.pod,
                _short(holder.digest),
                "pinned" if holder.pinned else "cached",
                holder.tier,
            )
            for holder in adapter.holders or ()
        ),
    )
    yield ""
    yield _table("ROUTER DIGEST PODS CANARY", map(_router, adapter.routers or ()))
    error = adapter.last_error
    last = f"{error.time} {error.reason}: {error.message}" if error else "none"
    yield Text(f"\nLast error: {printable(last)}")


def _adapter(adapter: AdapterView) -> tuple[object, ...]:
    status, ready = adapter.status, adapter.status.condition("Ready")
    state = ready.reason if ready and adapter.up_to_date else "Pending"
    if ready and ready.status == "True" and adapter.up_to_date:
        state = "yes"
    elif status.holds("Available"):
        state += " (still answers)"
    canary = status.canary
    share = canary and ("withdrawn" if canary.withdrawn else f"{canary.percent}%")
    alias = f" ({adapter.served_name})" if adapter.served_name != adapter.name else ""
    return (
        adapter.name + alias,
        state,
        adapter.pool,
        f"{status.ready_replicas}/{status.desired_replicas}",
        status.rank,
        _size(status.size_bytes),
        _short(status.digest),
        canary and f"{_short(canary.digest)} {share}",
    )


def _pod(pod: PodView) -> tuple[object, ...]:
    used, budget = _size(pod.adapter_bytes_used), _size(pod.adapter_bytes)
    state = f"{pod.state} ({', '.join(pod.differs)})" if pod.differs else pod.state
    return (
        *(pod.name, pod.pool, state, pod.requests, pod.pinned, pod.cached, pod.in_memory),
        *(used and f"{used}/{budget}", _size(pod.disk_bytes_free), pod.base),
    )


def _router(view: RouterView) -> tuple[object, ...]:
    if not view.reachable:
        return view.name, "unreachable", None, None
    canary = view.canary_digest and (
        f"{_short(view.canary_digest)} {view.canary_percent}%, {view.canary_errors} errors"
    )
    return view.name, _short(view.digest), view.pods, canary


def _table(heads: str, rows: Iterable[Iterable[object]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for head in heads.split():
        table.add_column(head, overflow="fold")
    for row in rows:  # as Text, so that a name is never read as markup
        table.add_row(*(Text("-" if cell is None else printable(str(cell))) for cell in row))
    return table


def _short(digest: str | None) -> str | None:
    return digest and digest.removeprefix("sha256:")[:12]


def _size(count: int | None) -> str | None:
    if count is None:
        return None
    for unit, step in (("Gi", 1 << 30), ("Mi", 1 << 20), ("Ki", 1 << 10)):
        if count >= step:
            return f"{count / step:.1f}{unit}"
    return str(count)
