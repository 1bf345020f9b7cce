"""Carries out placement on the pods, and remembers which loads have failed where."""

import asyncio
import functools
from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass

from lorafleet_adapters.refusal import Refusal
from lorafleet_fleet.admin.client import AdminClient
from lorafleet_fleet.admin.messages import Inventory, PinRequest, Route
from lorafleet_fleet.admin.watcher import ReportWatcher
from lorafleet_fleet.cluster.state import PodInfo
from lorafleet_fleet.pools import Pool
from lorafleet_operator.artifacts.supply import Supply
from lorafleet_operator.index import Claim, Register
from lorafleet_operator.jobs import Jobs
from lorafleet_operator.placement.plan import Load, Move, Unload, Wanted, free_bytes, place, shifts
from lorafleet_operator.resolve.version import Version
from lorafleet_operator.status.conditions import no_room
from lorafleet_operator.work_queue import Agenda

GRACE_SECONDS = 10.0  # to put back an adapter's only copy, well within what the routers wait
_REST_SECONDS = 10.0  # after a search for a shift has found none, since it reads every pin


@dataclass(frozen=True)
class _Attempt:
    """A move, with the inputs whose change gives it another try."""

    move: Move
    boot_id: str
    inputs: frozenset[tuple[object, ...]]


class Mover:
    def __init__(
        self,
        admin: AdminClient,
        pods: ReportWatcher[Inventory],
        supply: Supply,
        register: Register,
        agenda: Agenda,
    ) -> None:
        self.troubles: dict[Route, Refusal] = {}  # as in `World`, as is `overdue`
        self.overdue: set[Route] = set()
        self.going: dict[str, set[PodInfo]] = {}  # as in `Pool`
        self._admin = admin
        self._pods = pods
        self._supply = supply
        self._register = register
        self._agenda = agenda
        self._jobs: Jobs[_Attempt, None] = Jobs(agenda.wake_digest, agenda.pace)
        self._releases: Jobs[Unload, None] = Jobs(agenda.wake_digest, agenda.pace)
        self._absences: Jobs[str, bool] = Jobs(agenda.wake_digest)
        self._begun: dict[str, list[Move]] = {}  # by digest
        self._pools: list[Pool] = []
        self._outside: dict[PodInfo, Inventory] = {}  # pods that leave, or have another base
        # These are by pool.
        self._wanted: dict[str, dict[str, Wanted]] = defaultdict(dict)
        self._crowded_out: dict[str, set[str]] = defaultdict(set)
        self._free: dict[str, dict[PodInfo, int]] = {}
        self._uneven: set[str] = set()  # that have changed since they were last evened out
        self._rests: Jobs[None, None] = Jobs(lambda _: agenda.sweep(()))

    def peers(self, digest: str) -> list[str]:
        """The URLs of the pods that can give it, in any pool, and leaving or not."""
        inside = (pod for pool in self._pools for pod in pool.holders(digest))
        outside = (pod for pod, held in self._outside.items() if digest in held.pins)
        return [pod.url for pod in (*inside, *outside)]

    def look_again(self, pools: Mapping[str, Pool]) -> None:
        """A pod has come or gone."""
        self._pools = list(pools.values())
        inside = {pod for pool in self._pools for pod in pool.pods}
        self._outside = {pod: held for pod, held in self._pods.reports.items() if pod not in inside}
        self._uneven = set(pools)
        self._rests.close()
        for digest in self._begun:
            self._agenda.wake_digest(digest)

    def converge(
        self, digests: Collection[str], pools: Mapping[str, Pool], routed: Container[Route] | None
    ) -> None:
        """Starts the moves that these need, and notes what keeps any from its replicas.

        Nothing in `routed` is given up. None means that a router's view is unknown.
        """
        claims = {digest: self._claims(digest, pools) for digest in digests}
        for digest in digests:
            self._forget_stale_attempts(digest, claims[digest], pools)
        for name in dict.fromkeys([*pools, *self._wanted]):
            here = {digest: claims[digest].get(name, []) for digest in digests}
            self._converge_pool(name, pools.get(name), here, routed)
        for digest in digests:
            self._time_absences(digest, claims[digest], pools)
            self._release_leavers(digest, pools, routed)
        if not (self._begun or self._agenda.has_backlog):
            for name in sorted(self._uneven & pools.keys()):
                self._even_out(name, pools)

    def close(self) -> None:
        for jobs in (self._jobs, self._releases, self._absences, self._rests):
            jobs.close()

    def _claims(self, digest: str, pools: Mapping[str, Pool]) -> dict[str, list[Claim]]:
        by_pool = defaultdict(list)
        for claim in self._register.claims(digest):
            if claim.version.home(pools):
                by_pool[claim.version.pool].append(claim)
        return dict(by_pool)

    def _converge_pool(
        self,
        name: str,
        pool: Pool | None,
        claims: Mapping[str, Sequence[Claim]],
        routed: Container[Route] | None,
    ) -> None:
        wanted, crowded_out = self._wanted[name], self._crowded_out[name]
        for digest, claimants in claims.items():
            old = wanted.pop(digest, None)
            if pool and claimants:
                wanted[digest] = self._want(claimants, pool)
            if old or claimants:
                self._uneven.add(name)
        crowded_out.difference_update(claims)
        moves: list[Move] = []
        if pool and claims:
            begun = self._begun_in(name)
            self._notice_room(name, free_bytes(pool.pods, begun))
            items = [wanted.get(digest) or Wanted(digest, 0, 0) for digest in claims]
            moves, lacking_room = place(items, pool, begun)
            crowded_out |= lacking_room
            for move in moves:
                route = Route(pool=name, digest=move.digest)
                if claims[move.digest] or (routed is not None and route not in routed):
                    self._start(move, claims[move.digest], pool)
            if crowded_out:  # so that room is noticed if one of those fails
                self._free[name] = free_bytes(pool.pods, self._begun_in(name))
        for digest in claims:
            trouble = None
            if digest in crowded_out:
                trouble = no_room(wanted[digest].size_bytes, name)
            elif pool and digest in wanted and len(pool.holders(digest)) < wanted[digest].replicas:
                trouble = self._failure(digest, name)
            self._set_trouble(Route(pool=name, digest=digest), trouble)

    def _want(self, claims: Sequence[Claim], pool: Pool) -> Wanted:
        """Objects with the same artifact share its copies."""
        version = claims[0].version
        replicas = max(claim.adapter.spec.replicas_among(len(pool.pods)) for claim in claims)
        names = {c.version.served_name for c in claims if c.version == Version.of(c.adapter.status)}
        barred = frozenset(  # until its retry is due
            key.move.pod
            for key, job in self._jobs.of(version.digest).items()
            if isinstance(key.move, Load) and job.outcome and not (job.due or job.running)
        )
        return Wanted(version.digest, version.size_bytes, replicas, frozenset(names), barred)

    def _failure(self, digest: str, pool: str) -> Refusal | None:
        """A failure on one pod is no news while another is being tried."""
        jobs = self._jobs.of(digest).items()
        loads = [job for k, job in jobs if isinstance(k.move, Load) and k.move.pod.pool == pool]
        return loads[-1].outcome if loads and all(job.outcome for job in loads) else None

    def _set_trouble(self, route: Route, trouble: Refusal | None) -> None:
        self.troubles.pop(route, None)
        if trouble:
            self.troubles[route] = trouble

    def _time_absences(
        self, digest: str, claimed: Collection[str], pools: Mapping[str, Pool]
    ) -> None:
        absent = [name for name in claimed if not pools[name].holders(digest)]
        self.overdue -= {Route(pool=name, digest=digest) for name in self._absences.of(digest)}
        self._absences.keep_only(digest, absent)
        for name in absent:
            if self._absences.ensure(digest, name, lambda: asyncio.sleep(GRACE_SECONDS, True)):
                self.overdue.add(Route(pool=name, digest=digest))

    def _notice_room(self, pool: str, free: dict[PodInfo, int]) -> None:
        before, self._free[pool] = self._free.get(pool, {}), free
        if self._crowded_out[pool] and any(n > before.get(pod, 0) for pod, n in free.items()):
            self._agenda.sweep_digests(self._crowded_out[pool])

    def _even_out(self, name: str, pools: Mapping[str, Pool]) -> None:
        if any(job.running for job in self._rests.of(name).values()):
            return
        self._rests.keep_only(name)
        self._uneven.remove(name)
        counts = [len(held.pins) for held in pools[name].pods.values()]
        if max(counts) - min(counts) < 2:
            return
        loads = shifts(self._wanted[name], pools[name].pods)
        for load in loads:
            if claims := self._claims(load.digest, pools).get(name):
                self._start(load, claims, pools[name])
        if not loads:
            self._rests.ensure(name, None, lambda: asyncio.sleep(_REST_SECONDS))

    def _start(self, move: Move, claims: Sequence[Claim], pool: Pool) -> None:
        if isinstance(move, Load):
            work = functools.partial(self._load, move, claims, pool, self.peers(move.digest))
        else:
            work = functools.partial(self._unload, move)
        self._jobs.ensure(move.digest, self._attempt(move, claims, pool), work)
        self._note_begun(move.digest)

    def _note_begun(self, digest: str) -> None:
        self._begun.pop(digest, None)
        self.going.pop(digest, None)
        if moves := [key.move for key, job in self._jobs.of(digest).items() if job.running]:
            self._begun[digest] = moves
            self.going[digest] = {move.pod for move in moves if isinstance(move, Unload)}

    def _begun_in(self, pool: str) -> list[Move]:
        return [move for moves in self._begun.values() for move in moves if move.pod.pool == pool]

    def _attempt(self, move: Move, claims: Sequence[Claim], pool: Pool) -> _Attempt:
        inputs = (
            (
                c.adapter.uid,
                c.adapter.generation,
                c.version.input_hash,
                c.version.revision,
                self._supply.secrets.changes(c.adapter, c.version.source),
            )
            for c in claims
        )
        return _Attempt(move, pool.pods[move.pod].boot_id, frozenset(inputs))

    def _forget_stale_attempts(
        self, digest: str, claims: Mapping[str, Sequence[Claim]], pools: Mapping[str, Pool]
    ) -> None:
        def still_matters(key: _Attempt) -> bool:
            job, pool = jobs[key], pools.get(name := key.move.pod.pool or "")
            if pool is None or key.move.pod not in pool.pods:
                return False
            if isinstance(key.move, Unload) and digest not in pool.pods[key.move.pod].pins:
                return job.running
            current = job.outcome and key == self._attempt(key.move, claims.get(name, []), pool)
            return job.running or bool(current)

        jobs = self._jobs.of(digest)
        self._jobs.keep_only(digest, set(filter(still_matters, jobs)))
        self._note_begun(digest)

    def _release_leavers(
        self, digest: str, pools: Mapping[str, Pool], routed: Container[Route] | None
    ) -> None:
        """A pod that is leaving waits until it has no pins, so each goes once a peer has it.

        One for the pool's old base goes once no status and no router leads to it.
        """

        def is_needed(name: str, fingerprint: str) -> bool:
            versions = (claim.version for claim in self._register.claims(digest))
            claimed = any((v.pool, v.base_fingerprint) == (name, fingerprint) for v in versions)
            replaced = bool(pools[name].holders(digest))
            if fingerprint == pools[name].base.fingerprint:
                return claimed and not replaced
            in_use = routed is None or Route(pool=name, digest=digest) in routed
            return claimed or (in_use and not replaced)

        moves = [
            Unload(pod, digest)
            for pod, held in self._outside.items()
            if pod.leaving and digest in held.pins and (name := pod.pool or "") in pools
            if not is_needed(name, held.base.fingerprint)
        ]
        self._releases.keep_only(digest, moves)
        for move in moves:
            self._releases.ensure(digest, move, functools.partial(self._unload, move))

    async def _load(
        self, move: Load, claims: Sequence[Claim], pool: Pool, peers: list[str]
    ) -> None:
        if move.pod.url not in peers:
            await self._supply.restock(claims, pool, peers)
        request = PinRequest(names=sorted(move.names), sources=[self._supply.url, *peers])
        known = self._pods.reports.get(move.pod)
        report = await self._admin.pin(move.pod.url, move.digest, request, known)
        self._pods.refresh(move.pod, report)

    async def _unload(self, move: Unload) -> None:
        try:
            known = self._pods.reports.get(move.pod)
            self._pods.refresh(move.pod, await self._admin.unpin(move.pod.url, move.digest, known))
        except Refusal:
            await self._pods.refetch(move.pod)  # only the reply may have been lost
            raise
