"""`status.inputHash`: hashes of what a version was made from, as `SPEC_HASH/BASE_HASH`.

The spec hash is `SOURCE.ANNOTATION`, and covers what a person sets: the source with any digest,
and the reconcile annotation. A change to it fetches the source again.

The base hash is `DESCRIPTION.READER_VERSION`, or empty if the version has yet to be checked. A
change to it checks the same files again.
"""

import hashlib
import json

from lorafleet_adapters.pipeline import READER_VERSION
from lorafleet_fleet.pools import Pool
from lorafleet_fleet.resource import SourceSpec


def spec_hash_of(source: SourceSpec, digest: str | None, annotation: str) -> str:
    """Hashes a source, its pinned digest and the reconcile annotation.

    A source has the same hash in `spec.canary` as in `spec.source`, so a promotion fetches nothing.
    """
    # Defaults are left out, so that a release that adds a field does not fetch everything again.
    return f"{_hash([source.model_dump(exclude_defaults=True), digest])}.{_hash(annotation)}"


def spec_hash_in(input_hash: str) -> str:
    """The spec hash in a whole `inputHash`."""
    return input_hash.partition("/")[0]


def base_hash_of(pool: Pool) -> str:
    """Hashes what validation depends on: the pool's base, and this release's reading of files."""
    return f"{pool.base.whole_hash or pool.base.description_hash}.{READER_VERSION}"


def is_by_current_reader(base_hash: str) -> bool:
    """Whether a base hash is from a release that reads adapters' files as this one does."""
    return base_hash.endswith(f".{READER_VERSION}")


def differ_in_annotation_alone(one: str, other: str) -> bool:
    """Whether two spec hashes differ only in the reconcile annotation."""
    return one != other and one.partition(".")[0] == other.partition(".")[0]


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
