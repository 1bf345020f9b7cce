"""The events that a change of status makes. An object's first version makes none."""

from collections.abc import Iterator

from lorafleet_fleet.resource import Status
from lorafleet_operator.resolve.version import Version, same_files


def rollout_events(old: Status, new: Status) -> Iterator[tuple[str, str]]:
    """Each one's reason and message."""
    was, now = Version.of(old), Version.of(new)
    if was and now and was.digest != now.digest:
        if same_files(was, now):
            reason, what = "Rebuilt", "the same files, checked again"
        elif old.canary and same_files(old.canary, now):
            reason, what = "Promoted", "its canary"
        elif any(same_files(past, now) for past in old.history):
            reason, what = "RolledBack", "an earlier version"
        else:
            reason, what = "RolledOut", "a new version"
        origin = f"{now.source.uri} at {now.revision}"
        yield reason, f"serves {now.digest} in place of {was.digest}: {what}, from {origin}"
    if was and now and was.pool != now.pool:
        yield "Moved", f'is served by pool "{now.pool}" in place of "{was.pool}"'
    if new.canary and not (old.canary and same_files(old.canary, new.canary)):
        yield "CanaryStarted", f"{new.canary.digest} gets {new.canary.percent}% of the requests"
