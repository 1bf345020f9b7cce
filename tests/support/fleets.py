"""Plain data for the operator's and the router's decisions."""

from lorafleet_fleet.admin.messages import Base, Inventory, Pin
from lorafleet_fleet.cluster.state import PodInfo
from lorafleet_fleet.resource import CanaryStatus, LoraAdapter, Spec, Status


def pod(number, pool="default", url=None):
    return PodInfo(f"pod-{number}", url or f"pod-{number}", pool, f"time-{number}")


def inventory(*digests, free=100, fingerprint="base-1", boot_id="boot", version=0):
    base = Base(name="org/base", served_name="base", fingerprint=fingerprint, description_hash="d")
    pins = {digest: Pin(names=[]) for digest in digests}
    return Inventory(boot_id=boot_id, version=version, base=base, pins=pins, free_bytes=free)


def adapter(name="sql", created="time-0", status=None, **spec):
    spec = Spec(**{"source": {"uri": f"./{name}"}} | spec)
    return LoraAdapter(f"uid-{name}", name, 1, 1, created, "", spec, status or Status())


def canary_status(digest, percent):
    fields = {"base_fingerprint": "base-1", "source": {"uri": "./new"}, "rank": 1, "size_bytes": 1}
    return CanaryStatus(digest=digest, percent=percent, pool="default", input_hash="c", **fields)


def serving(name, digest, canary=None):
    return Status(
        canary=canary, digest=digest, served_name=name, pool="default", base_fingerprint="base-1"
    )
