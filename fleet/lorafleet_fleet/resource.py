"""The `LoraAdapter` resource. The CRD is generated from these models, descriptions and all."""

import math
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    WithJsonSchema,
    field_validator,
    model_validator,
)
from pydantic.alias_generators import to_camel

from lorafleet_adapters.sources.location import redacted
from lorafleet_adapters.storage.store import DIGEST_PATTERN

GROUP, VERSION, KIND, PLURAL = "lorafleet.dev", "v1alpha1", "LoraAdapter", "loraadapters"
API_VERSION = f"{GROUP}/{VERSION}"
POOL_LABEL = f"{GROUP}/pool"
ROUTER_LABEL = f"{GROUP}/router"
RECONCILE_ANNOTATION = f"{GROUP}/reconcile"
# The reasons of the Ready condition, other than a refusal's `Reason`.
SERVING = "Serving"
FETCHING, LOADING, CHECKING, ROUTING = PROGRESS = ("Fetching", "Loading", "Checking", "Routing")
CANARY_ERRORS = 3  # this many engine errors withdraw a canary

# The API server checks each rule in CEL, and `lorafleet up` checks it here, in the same words.
_URI = "^((hf|oci)://[^/]+/[^/]+|(s3|gs|az|https?)://[^/]|file:///|[.]/)"
_URI_MESSAGE = (
    "must be hf://org/repo, oci://registry/repo, s3://, gs://, az://, https://, http://, "
    "file:///path or ./path"
)
_INTERVAL = "^([0-9]{1,4}h)?([0-9]{1,4}m)?([0-9]{1,5}s)?$"
_INTERVAL_MESSAGE = "must be a time of at least 1s, such as 30s, 5m or 1h30m"
_PARENT = "(^|/)[.][.](/|$)|^/"
_PARENT_MESSAGE = "must be a relative path without '..'"
_REVISION_MESSAGE = "only an hf:// source has a revision"
_PERCENT = "^(100|[1-9][0-9]?)%$"
_REPLICAS_MESSAGE = (
    "must be at least 1, as a number without quotes, or a percentage from 1% to 100%"
)
# Or the next fetch of spec.source would give everyone what only the canary was meant to try.
_SAME_PLACE_MESSAGE = "a canary from the same place as spec.source needs spec.digest to be set"
_QUESTION_MESSAGE = "a check has either a prompt or messages"


def timestamp() -> str:
    """The current time, as Kubernetes writes times."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _cel(rule: str, message: str) -> dict[str, Any]:
    return {"x-kubernetes-validations": [{"rule": rule, "message": message}]}


def _differ(field: str) -> str:
    """CEL for "this field differs in the canary". The API server cannot price CEL's optionals."""
    ours, theirs = f"self.source.{field}", f"self.canary.source.{field}"
    return f"(has({ours}) && has({theirs}) ? {ours} != {theirs} : has({ours}) != has({theirs}))"


class Model(BaseModel):
    """The base of the resource's parts: frozen, in camel case, and with no unknown fields."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
    )


class SecretRef(Model):
    """A Secret in the same namespace."""

    name: str = Field(max_length=253, pattern="^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$")
    """The Secret's name."""


class SourceSpec(Model):
    """Where the adapter's files are."""

    model_config = ConfigDict(
        json_schema_extra=_cel(
            "!has(self.revision) || self.uri.startsWith('hf://')", _REVISION_MESSAGE
        )
    )

    uri: str = Field(
        max_length=2048, json_schema_extra=_cel(f"self.matches('{_URI}')", _URI_MESSAGE)
    )
    """hf://, s3://, gs://, az://, https:// or oci://, or a folder as file:///path or ./path."""
    revision: str | None = Field(default=None, min_length=1, max_length=255)
    """A branch, tag or commit on the Hub. It is pinned to a commit when it is fetched."""
    subfolder: str | None = Field(
        default=None,
        max_length=1024,
        json_schema_extra=_cel(f"!self.matches('{_PARENT}')", _PARENT_MESSAGE),
    )
    """The folder within the source that holds adapter_config.json."""
    secret_ref: SecretRef | None = None
    """Its credentials, in place of the operator's own."""
    poll_interval: str | None = Field(
        default=None,
        max_length=16,
        json_schema_extra=_cel(
            f"self.matches('{_INTERVAL}') && self.matches('[1-9]')", _INTERVAL_MESSAGE
        ),
    )
    """How often to look for a new version, such as 5m. Never, if absent."""

    def redacted(self) -> Self:
        """A copy whose URI has no password or signature."""
        return self.model_copy(update={"uri": redacted(self.uri)})

    @property
    def place(self) -> tuple[str, str | None, str | None]:
        """The fields that say which files it is, whatever its credentials and polling."""
        return self.uri, self.revision, self.subfolder

    @property
    def is_local(self) -> bool:
        """Whether it is a folder on a volume."""
        return self.uri.startswith(("file://", "./"))

    @property
    def poll_seconds(self) -> int:
        """The poll interval in seconds, or 0 for none."""
        parts = re.findall("([0-9]+)([hms])", self.poll_interval or "")
        return sum(int(count) * {"h": 3600, "m": 60, "s": 1}[unit] for count, unit in parts)

    @field_validator("poll_interval", mode="before")
    @classmethod
    def _is_a_time(cls, text: object) -> object:
        if text is not None and not (
            re.fullmatch(_INTERVAL, str(text)) and re.search("[1-9]", str(text))
        ):
            raise ValueError(_INTERVAL_MESSAGE)
        return text

    @field_validator("uri")
    @classmethod
    def _has_a_scheme(cls, uri: str) -> str:
        if not re.search(_URI, uri):
            raise ValueError(_URI_MESSAGE)
        return uri

    @field_validator("subfolder")
    @classmethod
    def _stays_inside(cls, subfolder: str | None) -> str | None:
        if re.search(_PARENT, subfolder or ""):
            raise ValueError(_PARENT_MESSAGE)
        return subfolder

    @model_validator(mode="after")
    def _revision_is_on_the_hub(self) -> Self:
        if self.revision and not self.uri.startswith("hf://"):
            raise ValueError(_REVISION_MESSAGE)
        return self


class Message(Model):
    """One turn of a chat."""

    role: Literal["system", "user", "assistant"]
    """Who says it."""
    content: str = Field(max_length=16384)
    """The text."""


class Check(Model):
    """A question, and what its greedy answer must hold."""

    model_config = ConfigDict(
        json_schema_extra=_cel("has(self.prompt) != has(self.messages)", _QUESTION_MESSAGE)
    )

    prompt: str | None = Field(default=None, min_length=1, max_length=16384)
    """The text to complete."""
    messages: list[Message] | None = Field(default=None, min_length=1, max_length=32)
    """The chat to answer."""
    max_tokens: int = Field(default=32, ge=1, le=1024)
    """The answer's greatest length."""
    matches: str = Field(min_length=1, max_length=1024)
    """A Python regular expression that must be found in the answer."""

    @model_validator(mode="after")
    def _asks_one_thing(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError(_QUESTION_MESSAGE)
        return self


class CanarySpec(Model):
    """A second version, which gets a share of the requests."""

    source: SourceSpec
    percent: int = Field(default=10, ge=0, le=100)
    """Its share. Requests with the same `user` all go the same way."""


class Spec(Model):
    """What to serve, and where."""

    model_config = ConfigDict(
        json_schema_extra=_cel(
            "!has(self.canary) || has(self.digest) || self.canary.source.uri != self.source.uri"
            f" || {_differ('revision')} || {_differ('subfolder')}",
            _SAME_PLACE_MESSAGE,
        )
    )

    source: SourceSpec
    pool: str = Field(
        default="default", max_length=63, pattern="^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$"
    )
    """The pods to serve it from: those whose label lorafleet.dev/pool has this value."""
    base_model: str | None = Field(default=None, min_length=1, max_length=1024)
    """The pool must serve this base. It accepts that one for an adapter that names another."""
    served_name: str | None = Field(
        default=None, max_length=253, pattern="^[A-Za-z0-9][A-Za-z0-9._:@+/-]*$"
    )
    """The `model` that clients send. The object's name if absent."""
    replicas: Annotated[
        int | str,
        WithJsonSchema(
            {"x-kubernetes-int-or-string": True, "maxLength": 4}
            | _cel(f"type(self) == int ? self >= 1 : self.matches('{_PERCENT}')", _REPLICAS_MESSAGE)
        ),
    ] = 2
    """How many pods hold it: a number, or a percentage of the pool. At most all of them."""
    digest: str | None = Field(default=None, pattern=DIGEST_PATTERN)
    """Serve exactly this version: one that the status or the store has, or the source gives."""
    checks: list[Check] = Field(default_factory=list, max_length=16)
    """A version gets traffic only after it has passed these."""
    canary: CanarySpec | None = None
    suspend: bool = Field(default_factory=bool)
    """Keep the version that is served, whatever else changes. Pods still get it back."""

    @field_validator("replicas", mode="before")
    @classmethod
    def _counts_pods(cls, value: object) -> object:
        if not (value >= 1 if type(value) is int else re.fullmatch(_PERCENT, str(value))):
            raise ValueError(_REPLICAS_MESSAGE)
        return value

    @model_validator(mode="after")
    def _canary_stays_apart(self) -> Self:
        if self.canary and not self.digest and self.canary.source.place == self.source.place:
            raise ValueError(_SAME_PLACE_MESSAGE)
        return self

    def replicas_among(self, pods: int) -> int:
        """How many pods should hold the adapter, in a pool of that size."""
        if isinstance(self.replicas, str):
            return max(1, math.ceil(pods * int(self.replicas.removesuffix("%")) / 100))
        return max(1, min(self.replicas, pods))


class Condition(Model):
    """Ready and Available are always present; the others only while true."""

    type: str
    """Ready, Available, Reconciling, Stalled or CanaryStalled."""
    status: Literal["True", "False"]
    """Whether the condition holds."""
    reason: str
    """A stable word for the cause."""
    message: str
    """The cause, and what to do about it."""
    observed_generation: int
    """The generation of the spec that this was judged for."""
    last_transition_time: str = Field(json_schema_extra={"format": "date-time"})
    """When the condition's status last changed."""


class PastVersion(Model):
    """A version that has been served."""

    digest: str
    """What spec.digest takes to serve it again."""
    base_fingerprint: str
    """The base model that it was validated for."""
    source: SourceSpec
    """Where it was fetched from."""
    revision: str | None = None
    """The commit, or the state of the files, that it was fetched at."""
    rank: int
    """Its largest rank."""
    size_bytes: int
    """The artifact's size."""
    served_at: str | None = Field(default=None, json_schema_extra={"format": "date-time"})
    """When it last began to get requests."""
    warnings: list[str] = Field(default_factory=list)
    """What validation remarked on."""


class CanaryStatus(PastVersion):
    """The version that gets a share of the requests, or that did until it was withdrawn."""

    digest: str
    """Its artifact."""
    pool: str
    """The pool that serves it."""
    input_hash: str
    """Hashes of what was asked for, and of the base that it was checked against."""
    percent: int
    """Its share."""
    withdrawn: bool = Field(default_factory=bool)
    """Whether engine errors have ended it. It stays so until its source changes."""


class Status(Model):
    """What is being served. After a failed update, that is still the last good version."""

    observed_generation: int = -1
    """The generation of the spec that the conditions describe."""
    observed_reconcile: str | None = None
    """The value of the annotation lorafleet.dev/reconcile that the conditions describe."""
    conditions: list[Condition] = Field(
        default_factory=list,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """The latest observations."""
    digest: str | None = None
    """The SHA-256 of the artifact that requests go to."""
    served_name: str | None = None
    """The name that leads to that artifact."""
    pool: str | None = None
    """The pool that serves it."""
    base_fingerprint: str | None = None
    """The base model that it was validated for."""
    input_hash: str | None = None
    """Hashes of what was asked for, and of the base that it was checked against."""
    source: SourceSpec | None = None
    """Where it was fetched from, and is fetched again if every copy is lost."""
    revision: str | None = None
    """The commit, or the state of the files, that it was fetched at."""
    rank: int | None = None
    """Its largest rank."""
    size_bytes: int | None = None
    """The artifact's size."""
    # The API server needs a bound to price the CEL rules inside.
    history: list[PastVersion] = Field(default_factory=list, max_length=10)
    """The last three versions that were served, newest first, then their earlier artifacts."""
    canary: CanaryStatus | None = None
    warnings: list[str] = Field(default_factory=list)
    """What a person should know, though it is served. `kubectl get` shows the first."""
    ready_replicas: int = Field(default_factory=int)
    """How many pods hold it and have generated a token through it."""
    desired_replicas: int = Field(default_factory=int)
    """How many pods should."""

    def redacted(self) -> Self:
        """A copy in which no source's URI has a password or a signature."""

        def clean(version: Any) -> Any:
            source = version and version.source
            return version.model_copy(update={"source": source.redacted()}) if source else version

        inner = {"canary": clean(self.canary), "history": [*map(clean, self.history)]}
        whole: Self = clean(self.model_copy(update=inner))
        return whole

    def condition(self, kind: str) -> Condition | None:
        """The condition of that type, if it is present."""
        return next((c for c in self.conditions if c.type == kind), None)

    def holds(self, kind: str) -> bool:
        """Whether the condition of that type is present and true."""
        return any(c.type == kind and c.status == "True" for c in self.conditions)


@dataclass(frozen=True)
class LoraAdapter:
    """One object, as it was read from the cluster or from a manifest."""

    uid: str
    name: str
    generation: int
    resource_version: int
    created: str  # RFC 3339, which sorts by time
    reconcile_request: str  # the value of `RECONCILE_ANNOTATION`, or ""
    spec: Spec
    status: Status
    namespace: str = ""
    prefix: str = ""  # what its served name begins with: "" or `namespace/`

    @property
    def title(self) -> str:
        """Its name for people, with its namespace's prefix."""
        return self.prefix + self.name

    @property
    def wanted_name(self) -> str:
        """The served name that its spec asks for."""
        return self.prefix + (self.spec.served_name or self.name)

    @property
    def trial(self) -> str | None:
        """The id of the canary that gets requests, or None if there is none or it is withdrawn.

        Routers count errors under this id, so that an earlier canary's do not count.
        """
        canary = self.status.canary
        if canary is None or canary.withdrawn:
            return None
        return f"{self.uid}/{canary.input_hash}/{canary.digest}"

    @property
    def seniority(self) -> tuple[str, str, str]:
        """A sort key that puts older objects first. The first wins a contested name."""
        return self.created, self.name, self.namespace
