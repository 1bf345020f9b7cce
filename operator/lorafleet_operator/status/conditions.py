"""From what is known of an adapter to its status. Nothing else decides that one is Ready."""

from typing import NamedTuple

from lorafleet_adapters.refusal import Reason, Refusal, printable
from lorafleet_adapters.sources.location import redacted
from lorafleet_fleet.resource import (
    CHECKING,
    FETCHING,
    LOADING,
    ROUTING,
    SERVING,
    CanaryStatus,
    Condition,
    LoraAdapter,
    SourceSpec,
    Status,
)
from lorafleet_operator.resolve import canaries
from lorafleet_operator.resolve.version import (
    Aims,
    Notice,
    Target,
    Version,
    is_settled,
    served_versions,
)
from lorafleet_operator.world import World

_OF_THE_CANARY = "spec.canary: "
_NOT_OF_A_REVISION = {
    Reason.NAME_CONFLICT,
    Reason.SUSPENDED,
    Reason.CANARY_WITHDRAWN,
    Reason.QUOTA_EXCEEDED,
    Reason.NO_PODS,
}


class _Holdup(NamedTuple):
    """Why it is not Ready."""

    reason: str
    message: str
    stalled: bool = False  # a retry cannot help


def next_status(adapter: LoraAdapter, aims: Aims, world: World, now: str) -> Status:
    target, canary, fallback = aims.target, aims.canary, aims.fallback
    pool = world.pools.get(adapter.spec.pool)
    desired = adapter.spec.replicas_among(len(pool.pods) if pool else 0)
    serving = Version.of(adapter.status)
    if fallback and world.may_fall_back(adapter, fallback, desired):
        serving = fallback
    if isinstance(target, Version) and world.has_passed(adapter, target, desired):
        serving = target
    available = serving is not None and _can_answer(adapter, serving, world)
    split = canaries.next_canary(adapter, aims, serving, desired, world, now)
    # Checking a served version again changes no answer for the worse, so Ready stands meanwhile.
    target = _as_settled(adapter, target)
    canary = canaries.withdrawal(split, canary) or _as_settled(adapter, canary)
    holdup = _holdup(adapter, target, adapter.spec.source, desired, available, world)
    if not holdup and adapter.spec.canary:
        holdup = _holdup(adapter, canary, adapter.spec.canary.source, desired, available, world)
        holdup = holdup and holdup._replace(message=_OF_THE_CANARY + holdup.message)
    if not holdup and isinstance(target, Version):
        holdup = _routing(adapter, target, split, available, world)
    answers = _answers(serving, split) if serving else ""
    reason, message, stalled = holdup or (SERVING, answers, False)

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
    if available:
        conditions.append(condition("Available", True, SERVING, answers))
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
        history=serving.ahead_of(adapter.status.history, now) if serving else [],
        canary=split,
        **(vars(serving) if serving else {})
        | {"warnings": _warnings(adapter, aims, serving, split, world)},
    )


def standing_refusal(adapter: LoraAdapter, of_canary: bool) -> Refusal | None:
    """The stall that the status has for this spec, if a revision may have been its cause."""
    stalled = adapter.status.condition("Stalled")
    if (
        stalled is None
        or stalled.observed_generation != adapter.generation
        or stalled.reason not in set(Reason) - _NOT_OF_A_REVISION
        or stalled.message.startswith(_OF_THE_CANARY) != of_canary
    ):
        return None
    return Refusal(Reason(stalled.reason), stalled.message.removeprefix(_OF_THE_CANARY))


def _as_settled(adapter: LoraAdapter, target: Target) -> Target:
    """The version that is Ready, if the target only renews it."""
    if not isinstance(target, Version):
        return target
    renewed = filter(target.renews, served_versions(adapter))
    return next((served for served in renewed if is_settled(adapter, served)), target)


def _warnings(
    adapter: LoraAdapter,
    aims: Aims,
    serving: Version | None,
    split: CanaryStatus | None,
    world: World,
) -> list[str]:
    notices = dict(aims.notices)
    if aims.fallback and (trouble := world.troubles.get(aims.fallback.route)):
        notices[Notice.NOT_CHECKED] = f"its new artifact is not served yet: {trouble.message}"
    warnings = []
    for kind in filter(notices.__contains__, Notice):
        standing = [text for text in adapter.status.warnings if text.startswith(f"{kind}: ")]
        warnings += [printable(f"{kind}: {notices[kind]}")] if notices[kind] else standing
    warnings += serving.warnings if serving else ()
    return warnings + [_OF_THE_CANARY + text for text in (split.warnings if split else ())]


def _can_answer(adapter: LoraAdapter, version: Version, world: World) -> bool:
    if not version.served_name:
        return False  # a newer tenant's prefix has taken the name
    if any(version.served_name in pool.base.names for pool in world.pools.values()):
        return False  # the routers give the name to that base
    if world.holders(version):
        return True
    return world.is_replacing(version) and adapter.status.holds("Available")


def _holdup(
    adapter: LoraAdapter,
    target: Target,
    source: SourceSpec,
    desired: int,
    available: bool,
    world: World,
) -> _Holdup | None:
    """What keeps one version from having its replicas and passing its checks."""
    if target is None:
        return _Holdup(FETCHING, f"fetching and validating {redacted(source.uri)}")
    if isinstance(target, Refusal):
        return _Holdup(target.reason, target.message, not target.retry)
    holders = world.holders(target)
    if available and is_settled(adapter, target) and (holders or world.is_replacing(target)):
        return None
    if holders < desired:
        if trouble := world.troubles.get(target.route):
            return _Holdup(trouble.reason, trouble.message, not trouble.retry)
        return _Holdup(LOADING, f"loaded on {holders} of {desired} pods")
    if (key := (adapter.uid, target.digest)) in world.unchecked:
        fault = world.unchecked[key]
        return _Holdup(CHECKING, f"asking spec.checks{f' again: {fault.message}' if fault else ''}")
    return None


def _routing(
    adapter: LoraAdapter, target: Version, split: CanaryStatus | None, available: bool, world: World
) -> _Holdup | None:
    old, same = adapter.status.canary, Version.of(adapter.status) == target
    if same and available and is_settled(adapter, target) and canaries.goes_on(old, split):
        return None
    written = same and _route_of(old) == _route_of(split)
    lagging = world.lagging_routers(adapter, target)
    if written and world.routers and not lagging:
        return None
    return _Holdup(ROUTING, f"waiting for {', '.join(lagging[:3]) or 'a router'} to route it")


def _route_of(canary: CanaryStatus | None) -> object:
    return canary and (
        canary.digest,
        canary.pool,
        canary.input_hash,
        canary.percent,
        canary.withdrawn,
    )


def _answers(version: Version, canary: CanaryStatus | None) -> str:
    text = f'answers as "{version.served_name}" with {version.digest[:19]}'
    if canary and not canary.withdrawn:
        text += f", and for {canary.percent}% with {canary.digest[:19]}"
    return text


def no_room(size_bytes: int, pool: str) -> Refusal:
    return Refusal(
        Reason.INSUFFICIENT_CAPACITY,
        f'too few pods in pool "{pool}" have {size_bytes:,} bytes of disk left for it. Add pods or '
        "disk, or delete other adapters.",
    )
