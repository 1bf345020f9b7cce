"""From what is known of an adapter to its status. Nothing else decides that one is Ready."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_fleet.admin.messages import Names, Route
from lorafleet_fleet.cluster import Member
from lorafleet_fleet.pools import Pool
from lorafleet_fleet.resource import Condition, LoraAdapter, Status
from lorafleet_operator.version import Version

SERVING = "Serving"
FETCHING, LOADING, CHECKING, ROUTING = PROGRESS = ("Fetching", "Loading", "Checking", "Routing")

Target = Version | Refusal | None  # None while it is being fetched


@dataclass(frozen=True)
class World:
    pools: Mapping[str, Pool]
    routers: Mapping[Member, Names | None]  # None for one that does not answer
    troubles: Mapping[Route, Refusal]  # why a digest is short of replicas in a pool
    overdue: Collection[Route]  # those that no pod has held for a while
    # By UID, the targets that have yet to pass their checks, and what kept the last try from a pod.
    unchecked: Mapping[str, Refusal | None]

    def holders(self, version: Version) -> int:
        pool = version.home(self.pools)
        return len(pool.holders(version.digest)) if pool else 0

    def trouble(self, version: Version) -> Refusal | None:
        return self.troubles.get(route_of(version))

    def lagging_routers(self, version: Version) -> list[str]:
        return sorted(
            router.name
            for router, names in self.routers.items()
            if not names or names.routes.get(version.served_name) != route_of(version)
        )


def route_of(version: Version) -> Route:
    return Route(pool=version.pool, digest=version.digest)


def is_settled(adapter: LoraAdapter, version: Version) -> bool:
    """Whether Ready has been written for this generation and this version."""
    status = adapter.status
    current = status.observed_generation == adapter.generation
    return current and Version.of(status) == version and status.holds("Ready")


def next_status(adapter: LoraAdapter, target: Target, world: World, now: str) -> Status:
    pool = world.pools.get(adapter.spec.pool)
    desired = adapter.spec.replicas_among(len(pool.pods) if pool else 0)
    serving = Version.of(adapter.status)
    checked = adapter.uid not in world.unchecked
    if isinstance(target, Version) and checked and world.holders(target) >= desired:
        serving = target
    available = serving is not None and _can_answer(adapter, serving, world)
    reason, message, stalled = _progress(adapter, target, desired, available, world)

    def condition(kind: str, holds: bool, reason: str, message: str) -> Condition:
        old = adapter.status.condition(kind)
        since = old.last_transition_time if old and old.status == str(holds) else now
        return Condition(
            type=kind,
            status="True" if holds else "False",
            reason=reason,
            message=message,
            observed_generation=adapter.generation,
            last_transition_time=since,
        )

    conditions = [condition("Ready", reason == SERVING, reason, message)]
    if available and serving:
        conditions.append(condition("Available", True, SERVING, _answers(serving)))
    else:
        conditions.append(condition("Available", False, reason, message))
    if reason != SERVING:
        conditions.append(condition("Stalled" if stalled else "Reconciling", True, reason, message))
    return Status(
        observed_generation=adapter.generation,
        observed_reconcile=adapter.reconcile_request or None,
        conditions=conditions,
        ready_replicas=world.holders(serving) if serving else 0,
        desired_replicas=desired,
        history=serving.ahead_of(adapter.status.history) if serving else [],
        **(dataclasses.asdict(serving) if serving else {}),
    )


def _can_answer(adapter: LoraAdapter, version: Version, world: World) -> bool:
    if any(pool.base.served_name == version.served_name for pool in world.pools.values()):
        return False  # the routers give the name to that base
    if world.holders(version):
        return True
    # While the only copy is being put back, the routers hold its requests.
    being_replaced = version.home(world.pools) is not None and not world.trouble(version)
    return (
        being_replaced
        and route_of(version) not in world.overdue
        and adapter.status.holds("Available")
    )


def _progress(
    adapter: LoraAdapter, target: Target, desired: int, available: bool, world: World
) -> tuple[str, str, bool]:
    """The reason and message of the Ready condition, and whether a retry cannot help."""
    if target is None:
        return FETCHING, f"fetching and validating {adapter.spec.source.uri}", False
    if isinstance(target, Refusal):
        return target.reason, target.message, not target.retry
    if available and is_settled(adapter, target):
        return SERVING, _answers(target), False
    if (holders := world.holders(target)) < desired:
        if trouble := world.trouble(target):
            return trouble.reason, trouble.message, not trouble.retry
        return LOADING, f"loaded on {holders} of {desired} pods", False
    if adapter.uid in world.unchecked:
        fault = world.unchecked[adapter.uid]
        return CHECKING, f"asking spec.checks{f' again: {fault.message}' if fault else ''}", False
    lagging = world.lagging_routers(target)
    if lagging or not world.routers or Version.of(adapter.status) != target:
        return ROUTING, f"waiting for {', '.join(lagging[:3]) or 'a router'} to route it", False
    return SERVING, _answers(target), False


def _answers(version: Version) -> str:
    return f'answers as "{version.served_name}" with {version.digest[:19]}'


def no_room(size_bytes: int, pool: str) -> Refusal:
    return Refusal(
        Reason.INSUFFICIENT_CAPACITY,
        f'too few pods in pool "{pool}" have {size_bytes:,} bytes of disk left for it. Add pods or '
        "disk, or delete other adapters.",
    )
