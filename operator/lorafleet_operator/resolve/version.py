"""A version of an adapter: one artifact, under one name, in one pool."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_fleet.admin.messages import Route
from lorafleet_fleet.pools import Pool
from lorafleet_fleet.resource import (
    POOL_LABEL,
    CanaryStatus,
    LoraAdapter,
    PastVersion,
    SourceSpec,
    Status,
)
from lorafleet_fleet.tenants import Tenancy
from lorafleet_operator.resolve import inputs

_HISTORY = 3
_EARLIER_ARTIFACTS = 6  # of those versions, which `spec.digest` may still name
_OF_THE_ARTIFACT = ("digest", "base_fingerprint", "revision", "rank", "size_bytes", "source")


@dataclass(frozen=True)
class Version:
    """The fields of the status that say what is served."""

    digest: str
    served_name: str
    pool: str
    base_fingerprint: str
    input_hash: str
    revision: str | None
    rank: int
    size_bytes: int
    source: SourceSpec
    warnings: tuple[str, ...] = field(default=(), compare=False)

    @classmethod
    def made_of(
        cls, past: "PastVersion | Version", served_name: str, pool: str, input_hash: str
    ) -> "Version":
        fields = {name: getattr(past, name) for name in _OF_THE_ARTIFACT}
        fields |= {"served_name": served_name, "pool": pool, "input_hash": input_hash}
        return cls(**fields, warnings=tuple(past.warnings))

    @classmethod
    def of(cls, status: Status) -> "Version | None":
        if not status.digest:
            return None
        fields = {name: getattr(status, name) for name in cls.__annotations__}
        fields["warnings"] = tuple(status.history[0].warnings if status.history else ())
        return cls(**fields)

    @classmethod
    def canary_of(cls, status: Status) -> "Version | None":
        """Withdrawn or not."""
        if (canary := status.canary) is None or status.served_name is None:
            return None
        return cls.made_of(canary, status.served_name, canary.pool, canary.input_hash)

    @property
    def asked(self) -> str:
        return inputs.asked_in(self.input_hash)

    @property
    def checked_for(self) -> str:
        """An `inputs.base_hash`, or "" if it has yet to be checked."""
        return self.input_hash.partition("/")[2]

    def as_past(self, served_at: str | None = None) -> PastVersion:
        fields = {name: getattr(self, name) for name in _OF_THE_ARTIFACT}
        return PastVersion(**fields, served_at=served_at, warnings=list(self.warnings))

    def as_canary(self, percent: int, before: CanaryStatus | None, now: str) -> CanaryStatus:
        own = dict(self.as_past(self._served_at(before, now)))
        return CanaryStatus(**own, pool=self.pool, input_hash=self.input_hash, percent=percent)

    def ahead_of(self, history: Sequence[PastVersion], now: str) -> list[PastVersion]:
        """A new artifact of the same files takes its version's place, and so costs no rollback."""
        versions = [self.as_past(self._served_at(history[0] if history else None, now))]
        earlier = []
        for past in (past for past in history if past.digest != self.digest):
            past = past.model_copy(update={"warnings": []}) if past.warnings else past
            if any(same_files(past, version) for version in versions):
                earlier.append(past)
            elif len(versions) < _HISTORY:
                versions.append(past)
        return versions + earlier[:_EARLIER_ARTIFACTS]

    def _served_at(self, before: PastVersion | None, now: str) -> str | None:
        return before.served_at if before and same_files(before, self) else now

    @property
    def route(self) -> Route:
        return Route(pool=self.pool, digest=self.digest)

    def home(self, pools: Mapping[str, Pool]) -> Pool | None:
        """Its pool, if that still has the base that it was validated for."""
        pool = pools.get(self.pool)
        return pool if pool and pool.base.fingerprint == self.base_fingerprint else None

    def renews(self, other: "Version") -> bool:
        """Whether it is the other, at most checked again for a base with the same weights."""
        ours, theirs = ((v.asked, v.served_name, v.pool, v.base_fingerprint) for v in (self, other))
        return ours == theirs and same_files(self, other)


Target = Version | Refusal | None  # None while it is being fetched


class Notice(StrEnum):
    """The first word of a warning that lasts only while its cause does."""

    WAITING = "Waiting"
    HELD_BACK = "HeldBack"
    NOT_CHECKED = "NotChecked"


class Aims(NamedTuple):
    """What an object should come to serve."""

    target: Target  # of `spec.source`
    canary: Target = None
    fallback: Version | None = None  # the version that is served, made for a changed base
    notices: Mapping[Notice, str | None] = {}  # None leaves one as the status has it
    canary_fallback: Version | None = None


def same_files(one: PastVersion | Version, other: PastVersion | Version) -> bool:
    same_revision = one.revision is not None and one.revision == other.revision
    return one.digest == other.digest or (same_revision and one.source.place == other.source.place)


def served_versions(adapter: LoraAdapter) -> list[Version]:
    """Those that the routers send requests to."""
    canary = Version.canary_of(adapter.status) if adapter.trial else None
    return [version for version in (Version.of(adapter.status), canary) if version]


def is_settled(adapter: LoraAdapter, version: Version) -> bool:
    """Whether Ready has been written for this generation and this version."""
    current = adapter.status.observed_generation == adapter.generation
    return current and adapter.status.holds("Ready") and version in served_versions(adapter)


def name_owners(adapters: Iterable[LoraAdapter]) -> dict[str, LoraAdapter]:
    """A name stays with the object that serves it, and otherwise goes to the oldest that asks."""
    # One that only asks for a name in another namespace's prefix must not keep it from them.
    oldest_last = sorted(adapters, key=lambda a: (not a.prefix, a.seniority), reverse=True)
    serving = {a.status.served_name: a for a in oldest_last if a.status.served_name}
    return {adapter.wanted_name: adapter for adapter in oldest_last} | serving


def suspension(adapter: LoraAdapter) -> Refusal | None:
    """For a suspended object that asks for anything but the version that it serves."""
    serving = Version.of(adapter.status) if adapter.spec.suspend else None
    if not adapter.spec.suspend or (serving and _has_what_it_asks_for(adapter, serving)):
        return None
    waiting = "a change to the spec is" if serving else "its first version is"
    return Refusal(Reason.SUSPENDED, f"spec.suspend is set, so {waiting} waiting. Unset it.")


def _has_what_it_asks_for(adapter: LoraAdapter, serving: Version) -> bool:
    spec, request, canary = adapter.spec, adapter.reconcile_request, adapter.status.canary
    asks = (spec.pool, adapter.wanted_name, inputs.asked(spec.source, spec.digest, request))
    wanted = spec.canary and (inputs.asked(spec.canary.source, None, request), spec.canary.percent)
    same_canary = wanted == (canary and (inputs.asked_in(canary.input_hash), canary.percent))
    return same_canary and asks == (serving.pool, serving.served_name, serving.asked)


def trespass(adapter: LoraAdapter, tenancy: Tenancy) -> Refusal | None:
    """What its namespace has not been granted."""
    first, slash, _ = adapter.wanted_name.partition("/")
    if slash and first != adapter.namespace and first in tenancy.listed and tenancy.prefix(first):
        message = (
            f"names that begin with {first}/ are that namespace's. Set another spec.servedName."
        )
        return Refusal(Reason.NAME_CONFLICT, message)
    sources = (adapter.spec.source, adapter.spec.canary and adapter.spec.canary.source)
    if any(s and s.is_local for s in sources) and not tenancy.of(adapter.namespace).volumes:
        return Refusal(
            Reason.SOURCE_FORBIDDEN,
            f"the namespace {adapter.namespace} may not read the operator's volumes. Use another "
            "kind of source, or ask for the grant `volumes`.",
        )
    return None


def objection(
    adapter: LoraAdapter, pools: Mapping[str, Pool], owners: Mapping[str, LoraAdapter]
) -> Refusal | None:
    """What rules this spec out before anything is fetched."""
    spec, name, remedy = adapter.spec, adapter.wanted_name, "Set another spec.servedName."
    if any(name in pool.base.names for pool in pools.values()):
        return Refusal(Reason.NAME_CONFLICT, f"{name} is the name of a base model. {remedy}")
    if owners[name].uid != adapter.uid:
        if owners[name].wanted_name != name:
            remedy = "It keeps it until it serves under its new one. Swap names through a third."
        owner = f"the LoraAdapter {owners[name].name}"
        if owners[name].namespace != adapter.namespace:
            owner, remedy = "an adapter of another namespace", "Set another spec.servedName."
        message = f"{owner} has the name {name}. {remedy}"
        return Refusal(Reason.NAME_CONFLICT, message)
    if spec.pool not in pools:
        return Refusal(
            Reason.NO_PODS,
            f"no ready pod labelled {POOL_LABEL}={spec.pool} answers the operator. Unless one "
            "is starting, check spec.pool, the pods, and that they have its admin token.",
        )
    base = pools[spec.pool].base
    if spec.base_model not in (None, base.name, *base.names):
        return Refusal(
            Reason.BASE_MODEL_MISMATCH,
            f'spec.baseModel is {spec.base_model}, and pool "{spec.pool}" serves {base.name}. '
            "Set spec.pool to a pool that serves that model.",
        )
    return None
