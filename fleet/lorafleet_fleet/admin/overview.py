"""What a router tells `lorafleet status`, and what that prints with --json."""

from typing import Literal

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from lorafleet_fleet.resource import Status


class _View(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True)


class LastError(_View):
    """The latest failure of an adapter, or of a request for it."""

    time: str
    reason: str
    message: str


class Holder(_View):
    """A pod's copy of one of an adapter's versions."""

    pod: str
    digest: str
    pinned: bool  # or else only cached
    tier: Literal["memory", "disk"]


class RouterView(_View):
    """Where one router sends one name."""

    name: str = ""
    reachable: bool = True
    digest: str | None = None
    pods: int = 0
    canary_digest: str | None = None
    canary_percent: int | None = None
    canary_errors: int | None = None
    last_error: LastError | None = None


class AdapterView(_View):
    """One `LoraAdapter`, with its status."""

    name: str
    served_name: str
    pool: str
    up_to_date: bool  # whether the status is of the current spec
    status: Status
    # These are given for one name only.
    holders: list[Holder] | None = None
    routers: list[RouterView] | None = None
    last_error: LastError | None = None


class PodView(_View):
    """One inference pod, with its load and its memory."""

    name: str
    pool: str
    node: str
    state: Literal["Serving", "Leaving", "OtherBase", "Unreachable"]
    differs: list[str] | None = None  # for OtherBase: what is not the pool's, such as "weights"
    base: str | None = None
    lossy: str | None = None  # the flag by which its answers differ from PEFT's
    slow_paths: list[str] | None = None  # the speed-ups that it has given up
    requests: int | None = None
    pinned: int | None = None
    cached: int | None = None
    in_memory: int | None = None
    adapter_bytes_used: int | None = None
    adapter_bytes: int | None = None
    disk_bytes_free: int | None = None


class InvalidManifest(_View):
    """A file that `lorafleet up` could not read."""

    file: str
    message: str


class Overview(_View):
    """The whole fleet."""

    adapters: list[AdapterView]
    pods: list[PodView]
    invalid_manifests: list[InvalidManifest] | None = None  # only under `lorafleet up`
