"""Finds the version that a source stands for: the one that is served, a stored one, or a new one.

Only a person's edit, annotation or poll has a source read anew. When the base changes, the same
files are checked again.
"""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources.location import redacted
from lorafleet_fleet.pools import Pool
from lorafleet_fleet.resource import LoraAdapter, PastVersion, SourceSpec
from lorafleet_operator.artifacts.supply import FilesLost, Made, Supply
from lorafleet_operator.jobs import Jobs
from lorafleet_operator.resolve import inputs
from lorafleet_operator.resolve.polling import Lookout, Poll
from lorafleet_operator.resolve.version import Notice, Target, Version, served_versions
from lorafleet_operator.status.conditions import standing_refusal
from lorafleet_operator.status.publisher import Publisher
from lorafleet_operator.work_queue import Agenda

_Key = tuple[object, ...]  # whatever starts the work afresh when it changes
_BETTER = "this release makes a better artifact of the same files."


@dataclass(frozen=True)
class Wish:
    """What `spec.source` or `spec.canary` asks for."""

    adapter: LoraAdapter
    pool: Pool
    source: SourceSpec
    digest: str | None = None
    is_canary: bool = False

    @functools.cached_property
    def asked(self) -> str:
        return inputs.asked(self.source, self.digest, self.adapter.reconcile_request)

    def version(self, past: PastVersion | Version, checked_for: str = "") -> Version:
        name, pool = self.adapter.wanted_name, self.adapter.spec.pool
        return Version.made_of(past, name, pool, f"{self.asked}/{checked_for}")


class Resolver:
    def __init__(
        self,
        supply: Supply,
        publisher: Publisher,
        agenda: Agenda,
        peers: Callable[[str], list[str]],
    ) -> None:
        """`peers` gives the URLs of the pods that have a digest."""
        self._supply = supply
        self._publisher = publisher
        self._agenda = agenda
        self._peers = peers
        self._makings: Jobs[_Key, Made] = Jobs(agenda.wake, agenda.pace)
        self._watching: Jobs[_Key, None] = Jobs(agenda.wake)
        self._polls: dict[tuple[str, _Key], Poll] = {}
        self._lookouts: dict[tuple[str, _Key], Lookout] = {}
        # These are of the object in hand.
        self._keys: set[_Key] = set()
        self._notices: dict[Notice, str | None] = {}

    @contextlib.contextmanager
    def working_on(self, uid: str) -> Iterator[dict[Notice, str | None]]:
        """Gives what the block finds worth a notice, and ends the work that it does not ask for."""
        self._keys, self._notices = set(), {}
        yield self._notices
        self._keep_only(uid, self._keys)

    def forget(self, uid: str) -> None:
        self._keep_only(uid, set())

    def close(self) -> None:
        self._makings.close()
        self._watching.close()

    def version(self, wish: Wish) -> Target:
        adapter, canary = wish.adapter, Version.canary_of(wish.adapter.status)
        known = ([canary] if canary else []) if wish.is_canary else served_versions(adapter)
        matches = (v for v in known if v.asked == wish.asked or v.digest == wish.digest)
        current = next((wish.version(v, v.checked_for) for v in matches), None)
        # A promotion serves the canary as it was tried, before it looks any further.
        promoting = current and known[0].asked != wish.asked
        found: Target = current
        if wish.digest:
            found = current or self._pinned(wish)
        elif wish.source.poll_interval and not (adapter.spec.suspend or promoting):
            found = self._polled(wish, current)
        elif not current:
            found = self._fetched(wish)
        if isinstance(found, Refusal) and not (current or wish.digest):
            found = self._outliving_its_source(wish, known, found) or found
        if not isinstance(found, Version):
            return found
        if wish.digest:
            self._say_if_held_back(wish, found)
        return self.rechecked(adapter, found, wish.pool)

    def rechecked(self, adapter: LoraAdapter, version: Version, pool: Pool) -> Target:
        """The version as it is on the pool's base of today."""
        if version.checked_for == (base := inputs.base_hash(pool)):
            return version
        past = version.as_past()
        key = (past.digest, past.source, past.revision, base, *self._retries(adapter, past.source))
        work = functools.partial(self._supply.recheck, adapter, past, pool, self._peers)
        made = self._make(adapter, key, work)
        # With the same weights under it, an artifact answers as it has until now.
        sound = version.base_fingerprint == pool.base.fingerprint
        in_place = version.route in (served.route for served in served_versions(adapter))
        if isinstance(made, Made):
            return self._renewal(adapter, version, made)
        if sound and isinstance(made, FilesLost):
            self._notices[Notice.NOT_CHECKED] = made.message
            return version
        if sound and in_place and (made is None or made.retry):
            self._notices.setdefault(Notice.NOT_CHECKED, made.message if made else None)
            return version
        return made

    def _renewal(self, adapter: LoraAdapter, old: Version, made: Made) -> Version:
        input_hash = f"{old.asked}/{made.checked_for}"
        new = Version.made_of(made.version, old.served_name, old.pool, input_hash)
        if old.source.poll_interval:  # files that were only touched are the poll's to take
            new = replace(new, revision=old.revision)
        if old.digest != adapter.spec.digest or new.digest == old.digest:
            return new
        # A store that has lost its records cannot say which release made an artifact.
        kept_before = any(warning.startswith(_BETTER) for warning in old.warnings)
        read_anew = made.read_anew and (kept_before or not inputs.is_read_as_now(old.checked_for))
        if read_anew and new.base_fingerprint == old.base_fingerprint:
            better = f"{_BETTER} To serve it, set spec.digest to {new.digest}."
            return replace(old, input_hash=input_hash, warnings=(better, *new.warnings))
        return new

    def _pinned(self, wish: Wish) -> Target:
        status = wish.adapter.status
        for past in (*status.history, status.canary):
            if past and past.digest == wish.digest:
                return wish.version(past)
        return self._fetched(wish)

    def _polled(self, wish: Wish, current: Version | None) -> Target:
        poll = self._poll(wish, current)
        if not self._notices.get(Notice.WAITING) and poll.waiting != "":
            self._notices[Notice.WAITING] = poll.waiting
        if not isinstance(poll.taken, str):
            return current or poll.taken
        if current and poll.stall:
            return poll.stall
        if current and poll.taken == current.revision:
            return current
        return self._fetched(wish, poll.taken, poll)

    def _fetched(self, wish: Wish, revision: str | None = None, poll: Poll | None = None) -> Target:
        base = inputs.base_hash(wish.pool)
        key = (wish.asked, base, revision, *self._retries(wish.adapter, wish.source))
        made = self._make(wish.adapter, key, functools.partial(self._fetch, wish, revision, poll))
        return wish.version(made.version, made.checked_for) if isinstance(made, Made) else made

    def _outliving_its_source(
        self, wish: Wish, known: list[Version], refusal: Refusal
    ) -> Version | None:
        """The latest version from a source that has been deleted, for an earlier manifest."""
        asked_anew = any(inputs.differ_in_request_alone(v.asked, wish.asked) for v in known)
        if refusal.reason != Reason.SOURCE_NOT_FOUND or asked_anew:
            return None
        place = wish.source.redacted().place
        history = wish.adapter.status.history
        return next((wish.version(past) for past in history if past.source.place == place), None)

    def _say_if_held_back(self, wish: Wish, version: Version) -> None:
        adapter, where = wish.adapter, redacted(wish.source.uri)
        if version.source.place != wish.source.redacted().place:
            held = f"spec.digest holds a version from another source than {where}"
        else:
            key = ("lookout", wish.asked, self._supply.secrets.changes(adapter, wish.source))
            lookout = self._lookouts.setdefault((adapter.uid, key), Lookout())
            at_once = all(served.asked != wish.asked for served in served_versions(adapter))
            self._watch(wish, key, lookout.run, interval=wish.source.poll_seconds, at_once=at_once)
            if lookout.seen is None:
                self._notices[Notice.HELD_BACK] = None
            if not lookout.seen or lookout.seen == version.revision:
                return
            held = f"{where} has changed, and spec.digest holds the earlier version"
        self._notices[Notice.HELD_BACK] = f"{held}. Unset it to serve the source's."

    def _poll(self, wish: Wish, current: Version | None) -> Poll:
        def warn(refusal: Refusal) -> None:
            message = f"new versions cannot be looked for: {refusal.message}"
            self._publisher.warn(adapter, refusal.reason, message)

        adapter = wish.adapter
        key = (wish.asked, self._supply.secrets.changes(adapter, wish.source))
        if (poll := self._polls.get((adapter.uid, key))) is None:
            stall = standing_refusal(adapter, wish.is_canary)
            start = current.revision if current else None
            poll = self._polls[adapter.uid, key] = Poll(wish.source.poll_seconds, start, stall)
            _resume(poll, adapter.status.history)
        self._watch(wish, key, poll.run, warn=warn)
        return poll

    def _watch(
        self, wish: Wish, key: _Key, run: Callable[..., Awaitable[None]], **arguments: object
    ) -> None:
        look = functools.partial(self._supply.look, wish.adapter, wish.source)
        wake = functools.partial(self._agenda.wake, wish.adapter.uid)
        self._keys.add(key)
        work = functools.partial(run, look, wake=wake, **arguments)
        self._watching.ensure(wish.adapter.uid, key, work)

    def _make(
        self, adapter: LoraAdapter, key: _Key, work: Callable[[], Awaitable[Made]]
    ) -> Made | Refusal | None:
        self._keys.add(key)
        return self._makings.ensure(adapter.uid, key, work)

    def _retries(self, adapter: LoraAdapter, source: SourceSpec) -> tuple[int, int]:
        """A change to either gives work that has failed another try."""
        return adapter.generation, self._supply.secrets.changes(adapter, source)

    def _keep_only(self, uid: str, keys: set[_Key]) -> None:
        for key in self._watching.of(uid).keys() - keys:
            self._polls.pop((uid, key), None)
            self._lookouts.pop((uid, key), None)
        self._makings.keep_only(uid, keys)
        self._watching.keep_only(uid, keys)

    async def _fetch(self, wish: Wish, revision: str | None, poll: Poll | None) -> Made:
        def accept(made: Made) -> None:
            if poll and made.version.revision != revision:
                poll.hurry()
                message = f"{redacted(wish.source.uri)} has changed again, and is left to settle."
                raise Refusal(Reason.SOURCE_UNAVAILABLE, message)
            if wish.digest not in (None, made.version.digest):
                raise Refusal(
                    Reason.DIGEST_MISMATCH,
                    f"the source gives {made.version.digest}. spec.digest must be that, or one "
                    "that the status names or that the store still has for this namespace.",
                )
            _refuse_another_base(wish, made)

        adapter, supply = wish.adapter, self._supply
        if wish.digest and (past := await supply.recall(adapter, wish.digest, wish.source)):
            return await self._recalled(wish, past)
        try:
            return await supply.prepare(adapter, wish.source, wish.pool, revision, accept)
        except Refusal:
            if wish.digest and (past := await supply.recall(adapter, wish.digest)):
                return await self._recalled(wish, past)
            raise

    async def _recalled(self, wish: Wish, past: PastVersion) -> Made:
        """Another object has had it, perhaps in a pool with another base."""
        with contextlib.suppress(FilesLost):
            made = await self._supply.recheck(wish.adapter, past, wish.pool, self._peers)
            _refuse_another_base(wish, made)
            if made.version.digest == past.digest:
                return made
        return Made(past, checked_for="")


def _refuse_another_base(wish: Wish, made: Made) -> None:
    """Unless a person has chosen the pair, or the object serves on such a base already."""
    if not made.other_base or wish.adapter.spec.base_model:
        return
    for served in served_versions(wish.adapter):
        if made.other_base in served.warnings or served.digest == made.version.digest:
            return
    raise Refusal(
        Reason.BASE_MODEL_MISMATCH,
        f"{made.other_base} Set spec.pool to a pool that serves that one, or set spec.baseModel to "
        f"{wish.pool.base.name} to accept this one.",
    )


def _resume(poll: Poll, history: list[PastVersion]) -> None:
    """The rest of the upload that was last taken may land after the operator has restarted."""
    if len(history) < 2:
        return
    last, before = history[:2]
    same = last.revision == poll.taken and last.source.place == before.source.place
    if same and last.served_at and before.revision:
        age = datetime.now(UTC) - datetime.fromisoformat(last.served_at)
        poll.follows(before.revision, asyncio.get_running_loop().time() - age.total_seconds())
