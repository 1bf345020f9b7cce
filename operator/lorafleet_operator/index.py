"""Which objects have which names and digests, so that a change touches only those it concerns."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from lorafleet_fleet.cluster.index import Index
from lorafleet_fleet.resource import LoraAdapter
from lorafleet_operator.resolve.version import Target, Version, name_owners, served_versions


@dataclass(frozen=True)
class Claim:
    """An object serves this version, or is rolling it out."""

    adapter: LoraAdapter
    version: Version


class Register:
    def __init__(self) -> None:
        self.owners: dict[str, LoraAdapter] = {}  # by name
        # By UID, the resource version since which the status has told routers what it does now.
        self.routed_since: dict[str, int] = {}
        self._forms: dict[str, Sequence[LoraAdapter]] = {}
        self._aims: dict[str, list[Version]] = {}
        self._names: Index[str] = Index()
        self._digests: Index[str] = Index()
        self._contested: dict[str, None] = {}

    def uids(self) -> list[str]:
        return list(self._forms)

    def note(self, uid: str, forms: Sequence[LoraAdapter]) -> Collection[str]:
        """Returns the digests that it had or has. `award_names` must follow.

        `forms` has the object, then its writes that may have landed, which hold their names and
        versions too. It is empty for one that is gone.
        """
        before = self._forms.get(uid)
        if not forms:
            for entries in (self._forms, self._aims, self.routed_since):
                entries.pop(uid, None)
        else:
            self._forms[uid] = forms
            # A restore of etcd takes resource versions back.
            restored = before and forms[0].resource_version < before[0].resource_version
            if not before or restored or _route(before[0]) != _route(forms[0]):
                self.routed_since[uid] = forms[0].resource_version
        names = (name for form in forms for name in (form.wanted_name, form.status.served_name))
        self._contested |= dict.fromkeys(self._names.put(uid, filter(None, names)))
        return self._reindex(uid)

    def award_names(self) -> list[str]:
        """Once for all notes, as thousands may ask for one. Returns the UIDs that it concerns."""
        names, self._contested = self._contested, {}
        return [rival for name in filter(self._award, names) for rival in self.named(name)]

    def aim(self, uid: str, targets: Iterable[Target]) -> Collection[str]:
        """Takes the versions that its spec asks for. Returns the digests that it had or has."""
        self._aims[uid] = [target for target in targets if isinstance(target, Version)]
        return self._reindex(uid)

    def has_aimed(self, uid: str) -> bool:
        return uid in self._aims

    def named(self, name: str) -> Collection[str]:
        return self._names.owners(name)

    def users(self, digest: str) -> Collection[str]:
        """With those that have it only in their history."""
        return self._digests.owners(digest)

    def claims(self, digest: str) -> list[Claim]:
        return [
            Claim(self._forms[uid][0], version)
            for uid in self.users(digest)
            for version in self._versions(uid)
            if version.digest == digest
        ]

    def _versions(self, uid: str) -> list[Version]:
        served = (version for form in self._forms.get(uid, ()) for version in served_versions(form))
        return [*self._aims.get(uid, ()), *served]

    def _reindex(self, uid: str) -> Collection[str]:
        past = (past.digest for form in self._forms.get(uid, ()) for past in form.status.history)
        return self._digests.put(uid, [*(v.digest for v in self._versions(uid)), *past])

    def _award(self, name: str) -> bool:
        """Whether that changes what its rivals are told."""
        old = self.owners.pop(name, None)
        forms = (form for uid in self.named(name) for form in self._forms[uid])
        if (new := name_owners(forms).get(name)) is None:
            return False
        self.owners[name] = new
        return not old or (old.uid, old.wanted_name) != (new.uid, new.wanted_name)


def _route(adapter: LoraAdapter) -> object:
    status = adapter.status
    return status.served_name, status.pool, status.digest, status.base_fingerprint, status.canary
