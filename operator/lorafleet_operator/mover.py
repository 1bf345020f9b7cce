"""Carries out placement on the pods, and remembers which loads have failed where."""

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from lorafleet_adapters.refusal import Refusal
from lorafleet_fleet.admin.client import AdminClient
from lorafleet_fleet.admin.follow import Follower
from lorafleet_fleet.admin.messages import Inventory, PinRequest, Route
from lorafleet_fleet.changes import Changes
from lorafleet_fleet.cluster import Member
from lorafleet_fleet.pools import Pool
from lorafleet_fleet.resource import LoraAdapter
from lorafleet_operator.jobs import Jobs
from lorafleet_operator.placement import Load, Unload, Wanted, place
from lorafleet_operator.status import no_room
from lorafleet_operator.supply import Supply
from lorafleet_operator.version import Version


@dataclass(frozen=True)
class Claim:
    """An object serves this version, or is rolling it out."""

    adapter: LoraAdapter
    version: Version


@dataclass(frozen=True)
class _Attempt:
    """A move, with the inputs whose change gives it another try."""

    move: Load | Unload
    boot_id: str
    inputs: frozenset[tuple[object, ...]]


class Mover:
    def __init__(
        self, admin: AdminClient, pods: Follower[Inventory], supply: Supply, changes: Changes
    ) -> None:
        self._admin = admin
        self._pods = pods
        self._supply = supply
        self._jobs: Jobs[_Attempt, None] = Jobs(changes)
        self._releases: Jobs[Unload, None] = Jobs(changes)

    def converge(
        self, claims: Sequence[Claim], pools: Mapping[str, Pool], routed: Collection[Route] | None
    ) -> dict[Route, Refusal]:
        """Starts the moves that are needed, and says what keeps a digest from its replicas.

        Nothing in `routed` is given up. None means that a router's view is unknown.
        """
        secrets = self._supply.secrets
        by_route: dict[Route, list[Claim]] = defaultdict(list)
        for claim in claims:
            by_route[claim.version.route].append(claim)

        def attempt(move: Load | Unload, pool: str) -> _Attempt:
            claimants = by_route.get(Route(pool=pool, digest=move.digest), [])
            inputs = {
                (
                    c.adapter.uid,
                    c.adapter.generation,
                    c.version.input_hash,
                    c.version.revision,
                    secrets.changes(c.version.source),
                )
                for c in claimants
            }
            return _Attempt(move, pools[pool].pods[move.pod].boot_id, frozenset(inputs))

        def still_matters(key: _Attempt) -> bool:
            job, pod = self._jobs.all[key], key.move.pod
            if pod.pool is None or pod.pool not in pools or pod not in pools[pod.pool].pods:
                return False
            failed = isinstance(job.outcome, Refusal)
            return job.running or (failed and key == attempt(key.move, pod.pool))

        self._jobs.keep_only(set(filter(still_matters, self._jobs.all)))
        begun = {key.move for key, job in self._jobs.all.items() if job.running}
        troubles, barred, failed = {}, defaultdict(set), set()
        for key, job in self._jobs.all.items():
            if isinstance(key.move, Load) and isinstance(job.outcome, Refusal):
                route = Route(pool=key.move.pod.pool or "", digest=key.move.digest)
                troubles[route] = job.outcome
                failed.add(key.move)
                if not job.due and not job.running:
                    barred[route].add(key.move.pod)

        for name, pool in pools.items():
            wanted = {
                route: _wanted(claimants, pool, frozenset(barred[route]))
                for route, claimants in by_route.items()
                if route.pool == name
            }
            moves, crowded_out = place(list(wanted.values()), pool.pods, begun)
            # A failure on one pod is no news while another is being tried, or has made up for it.
            hopeful = {
                m.digest
                for m in {*moves, *begun} - failed
                if isinstance(m, Load) and m.pod.pool == name
            }
            for route in wanted.keys() & troubles.keys():
                if (
                    route.digest in hopeful
                    or len(pool.holders(route.digest)) >= wanted[route].replicas
                ):
                    del troubles[route]
            for digest in crowded_out:
                route = Route(pool=name, digest=digest)
                troubles[route] = no_room(wanted[route].size_bytes, name)
            for move in moves:
                route = Route(pool=name, digest=move.digest)
                if isinstance(move, Load):
                    work = functools.partial(self._load, move, by_route[route][0].version, pool)
                    self._jobs.ensure(attempt(move, name), work)
                elif route in wanted or (routed is not None and route not in routed):
                    self._jobs.ensure(attempt(move, name), functools.partial(self._unload, move))
        self._release_leavers(by_route, pools)
        return troubles

    def close(self) -> None:
        self._jobs.keep_only(())
        self._releases.keep_only(())

    def _release_leavers(self, wanted: Collection[Route], pools: Mapping[str, Pool]) -> None:
        """A pod that is leaving waits until it has no pins, so each goes once a peer has it."""
        moves = set()
        for pod, inventory in self._pods.reports.items():
            if pod.leaving and (pool := pools.get(name := pod.pool or "")):
                for digest in inventory.pins:
                    if pool.holders(digest) or Route(pool=name, digest=digest) not in wanted:
                        moves.add(Unload(pod, digest))
        self._releases.keep_only(moves)
        for move in moves:
            self._releases.ensure(move, functools.partial(self._unload, move))

    async def _load(self, move: Load, version: Version, pool: Pool) -> None:
        peers = [pod.url for pod, held in self._pods.reports.items() if move.digest in held.pins]
        if move.pod.url not in peers:
            await self._supply.restock(version, pool, peers)
        request = PinRequest(names=sorted(move.names), sources=[self._supply.url, *peers])
        self._pods.refresh(move.pod, await self._admin.pin(move.pod.url, move.digest, request))

    async def _unload(self, move: Unload) -> None:
        self._pods.refresh(move.pod, await self._admin.unpin(move.pod.url, move.digest))


def _wanted(claims: Sequence[Claim], pool: Pool, barred: frozenset[Member]) -> Wanted:
    """Objects with the same artifact share its copies."""
    version = claims[0].version
    replicas = max(claim.adapter.spec.replicas_among(len(pool.pods)) for claim in claims)
    names = {c.version.served_name for c in claims if c.version == Version.of(c.adapter.status)}
    return Wanted(version.digest, version.size_bytes, replicas, frozenset(names), barred)
