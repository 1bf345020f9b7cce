"""A canary starts once it is loaded and checked, and ends by promotion, removal or errors."""

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_fleet.resource import CANARY_ERRORS, RECONCILE_ANNOTATION, CanaryStatus, LoraAdapter
from lorafleet_operator.desired import DesiredState
from lorafleet_operator.input_hash import spec_hash_in, spec_hash_of
from lorafleet_operator.status.observed import ObservedState
from lorafleet_operator.version import Target, Version, same_files, short


def next_canary(
    adapter: LoraAdapter,
    desired: DesiredState,
    observed: ObservedState,
    serving: Version | None,
    now: str,
) -> CanaryStatus | None:
    """The next `status.canary`. `serving` is the stable version that will be served beside it."""
    old, asked = adapter.status.canary, adapter.spec.canary
    wanted, fallback = desired.canary, desired.canary_fallback
    if old and observed.canary_errors >= CANARY_ERRORS:
        old = old.model_copy(update={"withdrawn": True})
    elif old and fallback and observed.may_fall_back(adapter, fallback):
        old = fallback.as_canary(old.percent, old, now)
    if serving is None or (adapter.spec.suspend and not isinstance(wanted, Version)):
        return old
    if asked is None:
        return old if old and _is_being_promoted(adapter, old, desired.target, serving) else None
    ended = check_withdrawn(old, wanted)
    if isinstance(wanted, Version) and not ended and observed.may_serve(wanted):
        return wanted.as_canary(asked.percent, old, now)
    return old and old.model_copy(update={"percent": asked.percent})


def _is_being_promoted(
    adapter: LoraAdapter, canary: CanaryStatus, target: Target, serving: Version
) -> bool:
    """A canary stays in the status until its promotion ends, so that its users keep their files."""
    if isinstance(target, Version):
        return target != serving and same_files(canary, target)
    if canary.withdrawn or (target and not target.retry):
        return False
    spec = adapter.spec
    asked = spec_hash_of(spec.source, spec.digest, adapter.reconcile_request)
    return canary.digest == spec.digest or spec_hash_in(canary.input_hash) == asked


def is_same_trial(old: CanaryStatus | None, new: CanaryStatus | None) -> bool:
    """Whether the same files get the same share of requests, or there is no canary in either."""
    if not (old and new):
        return old is new
    was, now = ((c.pool, spec_hash_in(c.input_hash), c.percent, c.withdrawn) for c in (old, new))
    return was == now and same_files(old, new)


def check_withdrawn(canary: CanaryStatus | None, wanted: Target) -> Refusal | None:
    """Refuses a canary that has been withdrawn, until its source or the annotation changes."""
    if not (canary and canary.withdrawn and isinstance(wanted, Version)):
        return None
    if spec_hash_in(canary.input_hash) != wanted.spec_hash or not same_files(canary, wanted):
        return None
    return Refusal(
        Reason.CANARY_WITHDRAWN,
        f"{short(canary.digest)} was withdrawn after {CANARY_ERRORS} engine errors. Change or "
        f"remove spec.canary, or change the annotation {RECONCILE_ANNOTATION} to try it again.",
    )
