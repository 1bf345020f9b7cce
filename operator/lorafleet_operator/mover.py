"""Carries out placement on the pods, and remembers which loads have failed where."""

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from lorafleet_adapters.refusal import Refusal
from lorafleet_fleet.admin.client import AdminClient
from lorafleet_fleet.admin.follow import Follower
from lorafleet_fleet.admin.messages import Inventory, PinRequest, Route
from lorafleet_fleet.changes import Changes
from lorafleet_fleet.cluster import Member
from lorafleet_fleet.pools import Pool
from lorafleet_fleet.resource import LoraAdapter
from lorafleet_operator.jobs import Jobs
from lorafleet_operator.keeping import Holders
from lorafleet_operator.placement import Load, Move, Unload, Wanted, place
from lorafleet_operator.status import no_room
from lorafleet_operator.supply import Supply
from lorafleet_operator.version import Version


@dataclass(frozen=True)
class Claim:
    """An object serves this version, or is rolling it out."""

    adapter: LoraAdapter
    version: Version


_Claims = Mapping[Route, Sequence[Claim]]


@dataclass(frozen=True)
class _Attempt:
    """A move, with the inputs whose change gives it another try."""

    move: Move
    boot_id: str
    inputs: frozenset[tuple[object, ...]]


@dataclass(frozen=True)
class _Record:
    """How the moves in one pool stand. A pod is barred from a digest until its retry is due."""

    begun: set[Move] = field(default_factory=set)
    failed: dict[Load, Refusal] = field(default_factory=dict)
    barred: dict[str, set[Member]] = field(default_factory=lambda: defaultdict(set))

    def troubles(
        self, planned: Sequence[Move], wanted: Mapping[str, Wanted], pool: Pool
    ) -> dict[str, Refusal]:
        """A failure on one pod is no news while another is being tried, or has made up for it."""
        loads = (move for move in (*planned, *self.begun) if isinstance(move, Load))
        hopeful = {load.digest for load in loads if load not in self.failed}
        return {
            load.digest: refusal
            for load, refusal in self.failed.items()
            if load.digest in wanted
            and load.digest not in hopeful
            and len(pool.holders(load.digest)) < wanted[load.digest].replicas
        }


class Mover:
    def __init__(
        self, admin: AdminClient, pods: Follower[Inventory], supply: Supply, changes: Changes
    ) -> None:
        self._admin = admin
        self._pods = pods
        self._supply = supply
        self._jobs: Jobs[_Attempt, None] = Jobs(changes)
        self._releases: Jobs[Unload, None] = Jobs(changes)

    def inventories(self) -> dict[Member, Inventory]:
        """The pods' own, less each copy that they have been asked to give up."""
        found, going = dict(self._pods.reports), defaultdict(set)
        for key, job in self._jobs.all.items():
            if job.running and isinstance(key.move, Unload):
                going[key.move.pod].add(key.move.digest)
        for pod in going.keys() & found.keys():
            pins = {d: pin for d, pin in found[pod].pins.items() if d not in going[pod]}
            found[pod] = found[pod].model_copy(update={"pins": pins})
        return found

    def converge(
        self,
        claims: Sequence[Claim],
        pools: Mapping[str, Pool],
        holders: Holders,
        routed: Collection[Route] | None,
    ) -> dict[Route, Refusal]:
        """Starts the moves that are needed, and says what keeps a digest from its replicas.

        Nothing in `routed` is given up. None means that a router's view is unknown.
        """
        by_route: dict[Route, list[Claim]] = defaultdict(list)
        for claim in claims:
            by_route[claim.version.route].append(claim)
        self._forget_stale_attempts(by_route, pools)
        troubles: dict[Route, Refusal] = {}
        for name, pool in pools.items():
            record = self._record(name)
            wanted = {
                route.digest: _wanted(claimants, pool, frozenset(record.barred[route.digest]))
                for route, claimants in by_route.items()
                if route.pool == name
            }
            moves, crowded_out = place(list(wanted.values()), pool.pods, record.begun)
            for move in moves:
                route = _route(move)
                if isinstance(move, Load):
                    version, peers = by_route[route][0].version, holders[move.digest]
                    work = functools.partial(self._load, move, version, pool, peers)
                elif move.digest in wanted or (routed is not None and route not in routed):
                    work = functools.partial(self._unload, move)
                else:
                    continue
                self._jobs.ensure(self._attempt(move, by_route, pool), work)
            found = record.troubles(moves, wanted, pool)
            found |= {digest: no_room(wanted[digest].size_bytes, name) for digest in crowded_out}
            troubles |= {Route(pool=name, digest=digest): why for digest, why in found.items()}
        self._release_leavers(by_route, pools)
        return troubles

    def close(self) -> None:
        self._jobs.keep_only(())
        self._releases.keep_only(())

    def _attempt(self, move: Move, claims: _Claims, pool: Pool) -> _Attempt:
        inputs = (
            (
                c.adapter.uid,
                c.adapter.generation,
                c.version.input_hash,
                c.version.revision,
                self._supply.secrets.changes(c.version.source),
            )
            for c in claims.get(_route(move), [])
        )
        return _Attempt(move, pool.pods[move.pod].boot_id, frozenset(inputs))

    def _forget_stale_attempts(self, claims: _Claims, pools: Mapping[str, Pool]) -> None:
        def still_matters(key: _Attempt) -> bool:
            job, pool = self._jobs.all[key], pools.get(key.move.pod.pool or "")
            if pool is None or key.move.pod not in pool.pods:
                return False
            failed = isinstance(job.outcome, Refusal)
            return job.running or (failed and key == self._attempt(key.move, claims, pool))

        self._jobs.keep_only(set(filter(still_matters, self._jobs.all)))

    def _record(self, pool: str) -> _Record:
        record = _Record()
        for key, job in self._jobs.all.items():
            if (move := key.move).pod.pool != pool:
                continue
            if job.running:
                record.begun.add(move)
            if isinstance(move, Load) and isinstance(job.outcome, Refusal):
                record.failed[move] = job.outcome
                if not job.due and not job.running:
                    record.barred[move.digest].add(move.pod)
        return record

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

    async def _load(self, move: Load, version: Version, pool: Pool, peers: list[str]) -> None:
        if move.pod.url not in peers:
            await self._supply.restock(version, pool, peers)
        request = PinRequest(names=sorted(move.names), sources=[self._supply.url, *peers])
        self._pods.refresh(move.pod, await self._admin.pin(move.pod.url, move.digest, request))

    async def _unload(self, move: Unload) -> None:
        try:
            self._pods.refresh(move.pod, await self._admin.unpin(move.pod.url, move.digest))
        except Refusal:
            await self._pods.ask_again(move.pod)  # only the reply may have been lost
            raise


def _route(move: Move) -> Route:
    return Route(pool=move.pod.pool or "", digest=move.digest)


def _wanted(claims: Sequence[Claim], pool: Pool, barred: frozenset[Member]) -> Wanted:
    """Objects with the same artifact share its copies."""
    version = claims[0].version
    replicas = max(claim.adapter.spec.replicas_among(len(pool.pods)) for claim in claims)
    names = {c.version.served_name for c in claims if c.version == Version.of(c.adapter.status)}
    return Wanted(version.digest, version.size_bytes, replicas, frozenset(names), barred)
