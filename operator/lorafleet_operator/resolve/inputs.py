"""`status.inputHash`, which is `SPEC.REQUEST/BASE`: hashes of what a version was made from.

The first two are a person's doing, and only a change to those has the source read anew. A change
to the third has the same files checked again.
"""

import hashlib
import json
from dataclasses import replace

from lorafleet_adapters.pipeline import READING
from lorafleet_fleet.pools import Pool
from lorafleet_fleet.resource import LoraAdapter, SourceSpec


def asked(source: SourceSpec, digest: str | None, request: str) -> str:
    """A canary's is that of the same source in `spec.source`, so a promotion fetches nothing."""
    # Defaults are left out, so that a release that adds a field does not fetch everything again.
    return f"{_hash([source.model_dump(exclude_defaults=True), digest])}.{_hash(request)}"


def asked_in(input_hash: str) -> str:
    return input_hash.partition("/")[0]


def base_hash(pool: Pool) -> str:
    return f"{pool.base.whole_hash or pool.base.description_hash}.{READING}"


def is_read_as_now(base_hash: str) -> bool:
    return base_hash.endswith(f".{READING}")


def differ_in_request_alone(one: str, other: str) -> bool:
    return one != other and one.partition(".")[0] == other.partition(".")[0]


def as_asked(adapter: LoraAdapter, source: SourceSpec) -> SourceSpec:
    """A status's source, with the password or signature that only the spec has."""
    sources = (adapter.spec.source, adapter.spec.canary and adapter.spec.canary.source)
    return next((one for one in sources if one and one.redacted() == source), source)


def migrated(adapter: LoraAdapter) -> LoraAdapter:
    """The first release stored one hash of all three, which cannot say which of them has changed.

    So its versions are taken to be what was asked of their sources, and to be unchecked.
    """
    status, spec = adapter.status, adapter.spec
    if not status.source or "/" in (status.input_hash or ""):
        return adapter

    def unchecked(source: SourceSpec, digest: str | None = None) -> dict[str, object]:
        request = status.observed_reconcile or ""
        return {"input_hash": f"{asked(as_asked(adapter, source), digest, request)}/"}

    pinned = spec.digest == status.digest
    update = unchecked(spec.source, spec.digest) if pinned else unchecked(status.source)
    if status.canary:
        update["canary"] = status.canary.model_copy(update=unchecked(status.canary.source))
    return replace(adapter, status=status.model_copy(update=update))


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
