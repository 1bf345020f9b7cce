"""Where each name leads. It reads only objects' status and pods' inventories, not the operator."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

from lorafleet_fleet.admin.messages import Base, Route
from lorafleet_fleet.cluster.index import Index
from lorafleet_fleet.cluster.state import PodInfo
from lorafleet_fleet.pools import Pool
from lorafleet_fleet.resource import LoraAdapter
from lorafleet_fleet.serving.replies import BASE_DIGEST


@dataclass(frozen=True)
class Destination:
    """Its pods are those of the moment."""

    pool: str
    digest: str
    fingerprint: str | None  # of the base that it needs
    pools: Mapping[str, Pool] = field(repr=False, compare=False)
    canary: "Destination | None" = None
    trial: str | None = None  # of a canary, as is its percent
    percent: int = 0
    namespace: str | None = None  # of the object that has the name; None for a base
    resource_version: int = 0

    @property
    def route(self) -> Route:
        return Route(pool=self.pool, digest=self.digest)

    @property
    def pods(self) -> list[PodInfo]:
        """Those that have it pinned."""
        home = self._home()
        return (
            home.holders(self.digest) if home and self.digest != BASE_DIGEST else [*self.pool_pods]
        )

    @property
    def pool_pods(self) -> Collection[PodInfo]:
        """Those that could take it."""
        return home.pods if (home := self._home()) else ()

    @property
    def base(self) -> Base | None:
        return home.base if (home := self._home()) else None

    def context_of(self, pod: PodInfo) -> int:
        """0 if that is not known."""
        held = home.pods.get(pod) if (home := self._home()) else None
        return (held and held.base.max_model_len) or 0

    def _home(self) -> Pool | None:
        pool = self.pools.get(self.pool)
        return pool and pool.for_base(self.fingerprint)


class Table(Mapping[str, Destination]):
    """The bases come first. Each change returns the names that may lead elsewhere after it."""

    def __init__(self, adapters: Mapping[str, LoraAdapter]) -> None:
        self._adapters = adapters
        self._pools: dict[str, Pool] = {}
        self._bases: dict[str, Destination] = {}
        self._served: dict[str, Destination] = {}
        self._last_bases: dict[str, list[str]] = {}  # by pool; they outlast a restart of its pods
        self._names: Index[str] = Index()  # by UID, the one that it serves and the one it wants
        self._digests: Index[str] = Index()  # by name

    def set_pools(self, pools: Mapping[str, Pool]) -> set[str]:
        before, after = (
            {id(held): held for pool in each.values() for held in pool.reachable().values()}
            for each in (self._pools, pools)
        )
        moved = [(before | after)[key] for key in before.keys() ^ after.keys()]
        names = {*self._bases, *self._leading_to([d for held in moved for d in held.pins])}
        self._pools.clear()
        self._pools.update(pools)
        self._last_bases |= {name: pool.base.names for name, pool in pools.items()}
        self._bases = {}
        for name in sorted(pools, key=lambda name: (name != "default", name)):
            base = Destination(name, BASE_DIGEST, pools[name].base.fingerprint, self._pools)
            for served_name in pools[name].base.names:
                self._bases.setdefault(served_name, base)
        return names | self._bases.keys()

    def read(self, uids: Collection[str] | None) -> set[str]:
        """Takes the objects that have changed, or None for all."""
        names: set[str] = set()
        for uid in [*self._names.all_owners(), *self._adapters] if uids is None else uids:
            adapter = self._adapters.get(uid)
            own = (adapter.status.served_name, adapter.wanted_name) if adapter else ()
            names.update(self._names.put(uid, filter(None, own)))
        for name in names:
            self._award(name)
        return names

    def pins_changed(self, digests: Collection[str]) -> set[str]:
        for pool in self._pools.values():
            pool.invalidate(digests)
        return self._leading_to(digests)

    def asking_for(self, name: str) -> list[LoraAdapter]:
        return [adapter for adapter in self._named(name) if adapter.wanted_name == name]

    def __getitem__(self, name: str) -> Destination:
        if found := self._bases.get(name) or self._served.get(name):
            return found
        for pool, names in self._last_bases.items():
            if name in names:
                return Destination(pool, BASE_DIGEST, None, self._pools)
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        yield from self._bases
        last = (name for names in self._last_bases.values() for name in names)
        yield from sorted({*self._served, *last} - self._bases.keys())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return bool(self._served or self._last_bases)

    def _leading_to(self, digests: Collection[str]) -> set[str]:
        return {name for digest in digests for name in self._digests.owners(digest)}

    def _named(self, name: str) -> list[LoraAdapter]:
        return [self._adapters[uid] for uid in self._names.owners(name) if uid in self._adapters]

    def _award(self, name: str) -> None:
        serving = (
            adapter
            for adapter in self._named(name)
            if adapter.status.served_name == name and adapter.status.digest and adapter.status.pool
        )
        if (adapter := min(serving, key=lambda a: a.seniority, default=None)) is None:
            self._served.pop(name, None)
            self._digests.put(name, ())
            return
        status = adapter.status
        to = Destination(
            status.pool or "",
            status.digest or "",
            status.base_fingerprint,
            self._pools,
            namespace=adapter.namespace,
            resource_version=adapter.resource_version,
        )
        if (canary := status.canary) and adapter.trial:
            second = replace(
                to,
                pool=canary.pool,
                digest=canary.digest,
                fingerprint=canary.base_fingerprint,
                trial=adapter.trial,
                percent=canary.percent,
            )
            to = replace(to, canary=second)
        self._served[name] = to
        self._digests.put(name, (version.digest for version in (to, to.canary) if version))
