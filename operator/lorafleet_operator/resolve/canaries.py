"""A canary's course: it starts once it has passed, and ends by promotion, removal or errors."""

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_fleet.resource import CANARY_ERRORS, RECONCILE_ANNOTATION, CanaryStatus, LoraAdapter
from lorafleet_operator.resolve import inputs
from lorafleet_operator.resolve.version import Aims, Target, Version, same_files
from lorafleet_operator.world import World


def next_canary(
    adapter: LoraAdapter, aims: Aims, serving: Version | None, replicas: int, world: World, now: str
) -> CanaryStatus | None:
    """`serving` is of `spec.source`."""
    old, asked = adapter.status.canary, adapter.spec.canary
    wanted, fallback = aims.canary, aims.canary_fallback
    if old and world.canary_errors(adapter) >= CANARY_ERRORS:
        old = old.model_copy(update={"withdrawn": True})
    elif old and fallback and world.may_fall_back(adapter, fallback, replicas):
        old = fallback.as_canary(old.percent, old, now)
    if serving is None or (adapter.spec.suspend and not isinstance(wanted, Version)):
        return old
    if asked is None:
        return old if old and _is_being_promoted(adapter, old, aims.target, serving) else None
    ended = withdrawal(old, wanted)
    if isinstance(wanted, Version) and not ended and world.has_passed(adapter, wanted, replicas):
        return wanted.as_canary(asked.percent, old, now)
    return old and old.model_copy(update={"percent": asked.percent})


def _is_being_promoted(
    adapter: LoraAdapter, canary: CanaryStatus, target: Target, serving: Version
) -> bool:
    """Its users stay with it meanwhile, and only the status says which files were tried."""
    if isinstance(target, Version):
        return target != serving and same_files(canary, target)
    if canary.withdrawn or (target and not target.retry):
        return False
    spec = adapter.spec
    asked = inputs.asked(spec.source, spec.digest, adapter.reconcile_request)
    return canary.digest == spec.digest or inputs.asked_in(canary.input_hash) == asked


def goes_on(old: CanaryStatus | None, new: CanaryStatus | None) -> bool:
    """Whether the same files get the same requests, or there is no canary before or after."""
    if not (old and new):
        return old is new
    was, now = ((c.pool, inputs.asked_in(c.input_hash), c.percent, c.withdrawn) for c in (old, new))
    return was == now and same_files(old, new)


def withdrawal(record: CanaryStatus | None, wanted: Target) -> Refusal | None:
    """The refusal of a canary that is the very one that was withdrawn."""
    if not (record and record.withdrawn and isinstance(wanted, Version)):
        return None
    if inputs.asked_in(record.input_hash) != wanted.asked or not same_files(record, wanted):
        return None
    return Refusal(
        Reason.CANARY_WITHDRAWN,
        f"{record.digest[:19]} was withdrawn after {CANARY_ERRORS} engine errors. Change or "
        f"remove spec.canary, or change the annotation {RECONCILE_ANNOTATION} to try it again.",
    )
