"""The namespaces that share one installation, and what each is granted."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from pydantic import Field, field_validator

from lorafleet_fleet.resource import Model


class Quota(Model):
    """None is no limit."""

    adapters: int | None = Field(default=None, ge=0)
    bytes: int | None = Field(default=None, ge=0)  # of the artifacts that each object serves
    concurrent_requests: int | None = Field(default=None, ge=1)

    @field_validator("*", mode="before")
    @classmethod
    def _is_given(cls, value: object) -> object:
        if value is None:  # as in a half-written file
            raise ValueError("has no value. For no limit, leave it out")
        return value

    @field_validator("bytes", mode="before")
    @classmethod
    def _in_bytes(cls, size: object) -> object:
        if not isinstance(size, str):
            return size
        if not (parts := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,6})?)(?:([KMGT])i)?", size)):
            raise ValueError("must be a number of bytes, or a size such as 500Mi or 10Gi")
        return int(float(parts[1]) * 1024 ** " KMGT".index(parts[2] or " "))


class Tenant(Model):
    bare_names: bool = False  # or else its adapters are served as `namespace/name`
    operator_identity: bool = False  # the default Secret, the environment, the workload's identity
    volumes: bool = False  # file:// and ./ sources
    quota: Quota = Quota()


@dataclass(frozen=True)
class Tenancy:
    home: str = ""  # the operator's own namespace, which has every grant
    listed: Mapping[str, Tenant] = field(default_factory=dict)  # home too, to give it a quota

    @property
    def namespaces(self) -> list[str]:
        return list(dict.fromkeys([self.home, *self.listed]))

    def of(self, namespace: str) -> Tenant:
        tenant = self.listed.get(namespace, _NO_GRANTS)
        if namespace != self.home:
            return tenant
        return Tenant(bare_names=True, operator_identity=True, volumes=True, quota=tenant.quota)

    def prefix(self, namespace: str) -> str:
        """What the names of its adapters begin with."""
        return "" if self.of(namespace).bare_names else f"{namespace}/"


_NO_GRANTS = Tenant()
