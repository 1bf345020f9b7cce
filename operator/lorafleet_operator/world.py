"""What one reconcile pass has seen of the pods and the routers."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from lorafleet_adapters.refusal import Refusal
from lorafleet_fleet.admin.messages import Names, Route
from lorafleet_fleet.cluster.state import PodInfo
from lorafleet_fleet.pools import Pool
from lorafleet_fleet.resource import LoraAdapter
from lorafleet_operator.resolve.version import Version

# By UID and digest, the targets that have yet to pass their checks, and what kept the last try
# from a pod.
Unchecked = Mapping[tuple[str, str], Refusal | None]


@dataclass(frozen=True)
class World:
    pools: Mapping[str, Pool]
    routers: Mapping[PodInfo, Names | None]  # None for one that does not answer
    troubles: Mapping[Route, Refusal]  # why a digest is short of replicas in a pool
    overdue: Collection[Route]  # those that no pod has held for a while
    unchecked: Unchecked
    routed_since: Mapping[str, int] = field(default_factory=dict)  # as in `Register`

    def holders(self, version: Version) -> int:
        """With those that go on answering for it after its pool's base has changed."""
        pool = self.pools.get(version.pool)
        pods = pool and pool.for_base(version.base_fingerprint)
        return len(pods.holders(version.digest)) if pods else 0

    def has_passed(self, adapter: LoraAdapter, version: Version, replicas: int) -> bool:
        """Whether it may have traffic."""
        checked = (adapter.uid, version.digest) not in self.unchecked
        return checked and self.holders(version) >= replicas

    def may_fall_back(self, adapter: LoraAdapter, version: Version, replicas: int) -> bool:
        """One copy is better than none, but an object that stays Ready has them all."""
        return self.has_passed(adapter, version, replicas if adapter.status.holds("Ready") else 1)

    def is_replacing(self, version: Version) -> bool:
        """Whether a copy should soon be back. The routers hold its requests meanwhile."""
        hopeless = version.route in self.troubles or version.route in self.overdue
        return version.home(self.pools) is not None and not hopeless

    def lagging_routers(self, adapter: LoraAdapter, version: Version) -> list[str]:
        """Those that do not yet send its name to this version, and to its status's canary."""
        canary, name = adapter.status.canary, version.served_name
        wanted = (adapter.trial, canary.pool, canary.percent) if canary and adapter.trial else None

        def agrees(names: Names) -> bool:
            # After a quick undo, one that has yet to read either change has the right route too.
            read = names.read.get(name)
            if read is not None and read < self.routed_since.get(adapter.uid, 0):
                return False
            split = names.canaries.get(name)
            has = split and (split.trial, split.route.pool, split.percent)
            return names.routes.get(name) == version.route and has == wanted

        return sorted(r.name for r, names in self.routers.items() if not names or not agrees(names))

    def canary_errors(self, adapter: LoraAdapter) -> int:
        name = adapter.status.served_name or ""
        splits = (names.canaries.get(name) for names in self.routers.values() if names)
        return sum(split.errors for split in splits if split and split.trial == adapter.trial)
