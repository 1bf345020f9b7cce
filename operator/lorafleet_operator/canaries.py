"""A canary's course: it starts once it has passed, and ends by promotion, removal or errors."""

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_fleet.resource import CANARY_ERRORS, RECONCILE_ANNOTATION, CanaryStatus, LoraAdapter
from lorafleet_operator.version import Target, Version
from lorafleet_operator.world import World


def next_canary(
    adapter: LoraAdapter,
    target: Target,
    serving: Version | None,
    wanted: Target,
    replicas: int,
    world: World,
) -> CanaryStatus | None:
    """`target` and `serving` are of `spec.source`, and `wanted` is of `spec.canary`."""
    old, asked = adapter.status.canary, adapter.spec.canary
    if old and world.canary_errors(adapter) >= CANARY_ERRORS:
        old = old.model_copy(update={"withdrawn": True})
    if adapter.spec.suspend or serving is None:
        return old
    if asked is None:
        # Its users stay with it while it is being promoted.
        coming = target.digest if isinstance(target, Version) and target != serving else None
        return old if old and old.digest == coming else None
    ended = withdrawal(old, wanted)
    if isinstance(wanted, Version) and not ended and world.has_passed(adapter, wanted, replicas):
        return wanted.as_canary(asked.percent)
    return old and old.model_copy(update={"percent": asked.percent})


def withdrawal(record: CanaryStatus | None, wanted: Target) -> Refusal | None:
    """The refusal of a canary that is the very one that was withdrawn."""
    if not (record and record.withdrawn and isinstance(wanted, Version)):
        return None
    if (record.digest, record.input_hash) != (wanted.digest, wanted.input_hash):
        return None
    return Refusal(
        Reason.CANARY_WITHDRAWN,
        f"{record.digest[:19]} was withdrawn after {CANARY_ERRORS} engine errors. Change or "
        f"remove spec.canary, or change the annotation {RECONCILE_ANNOTATION} to try it again.",
    )
