"""The decision alone. Nothing here opens a connection."""

import pytest

from lorafleet_adapters.sources.network.connect import _exempts
from lorafleet_adapters.sources.network.guard import Guard

OWN_MACHINE = [
    *("127.0.0.1", "127.9.9.9", "0.0.0.0", "::", "::1", "fe80::1%eth0", "169.254.169.254"),
    *("169.254.170.23", "fd00:ec2::254", "100.100.100.200", "168.63.129.16"),
    *("::ffff:127.0.0.1", "64:ff9b::a9fe:a9fe", "2002:7f00:1::"),
]
INTERNAL = [
    *("10.96.0.1", "172.16.0.1", "192.168.1.1", "100.64.0.1", "198.18.0.1", "240.0.0.1"),
    *("192.0.0.192", "224.0.0.1", "255.255.255.255", "34.118.224.1", "fd12::1", "fec0::1"),
    *("ff02::1", "::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b:1::1", "2001::1"),
]
PUBLIC = ["8.8.8.8", "172.32.0.1", "2606:4700::1111", "::ffff:8.8.8.8", "64:ff9b::808:808"]


def permitted(guard, host="minio.ml.svc", port=9000):
    return [one for one in (*OWN_MACHINE, *INTERNAL, *PUBLIC) if guard.permits(host, port, one)]


def test_only_public_addresses_are_permitted_at_first():
    assert permitted(Guard()) == PUBLIC


@pytest.mark.parametrize("entry", ["minio.ml.svc", "MinIO.ml.svc:9000"])
def test_a_listed_host_may_have_any_address(entry):
    guard = Guard.parse([entry])
    assert permitted(guard) == [*OWN_MACHINE, *INTERNAL, *PUBLIC]
    assert permitted(guard, "x.minio.ml.svc") == permitted(guard, "minio.ml.svc.example") == PUBLIC


def test_a_listed_port_or_default_endpoint_opens_no_other_port():
    assert permitted(Guard.parse(["minio.ml.svc:9001"])) == PUBLIC
    guard = Guard().allowing(["https://minio.ml.svc/path", None, "http://[bad"])
    assert permitted(guard, port=80) == PUBLIC != permitted(guard, port=443)
    assert Guard.parse(["[fd12::1]:80"]).permits("fd12::1", 80, "fd12::1")


def test_a_listed_domain_never_leads_to_the_machine_itself():
    guard = Guard.parse(["*.ml.svc"])
    assert permitted(guard) == [*INTERNAL, *PUBLIC] and permitted(guard, "html.svc") == PUBLIC


def test_a_network_is_allowed_or_taken_for_the_clusters():
    guard = Guard.parse(["10.0.0.0/8", "fd12::1"], cluster=["2606:4700::/32", "8.8.0.0/16"])
    assert permitted(guard) == ["10.96.0.1", "fd12::1", "::ffff:10.0.0.1", "172.32.0.1"]


def test_only_a_network_inside_the_machines_own_ranges_opens_them():
    wide = ["0.0.0.0/0", "::/0", "fd00::/8", "100.64.0.0/10", "100.100.100.200/31"]
    assert permitted(Guard.parse(wide)) == [*INTERNAL, *PUBLIC]
    narrow = Guard.parse([*wide, "169.254.170.0/24", "fd00:ec2::/32", "::1"])
    assert permitted(narrow) == ["::1", "169.254.170.23", "fd00:ec2::254", *INTERNAL, *PUBLIC]


@pytest.mark.parametrize("start", ["*", "a.*", "", "a/b", "::ffff:10.0.0.1%25", "::1%a"])
def test_only_a_plain_name_is_under_a_domain(start):
    guard, host = Guard.parse(["*.ml.svc"]).confined_to(["http://*.ml.svc"]), f"{start}.ml.svc"
    assert permitted(guard, host) == PUBLIC and not guard.lists(host, 80)
    assert guard.is_outside_confinement(host, 80) and not guard.is_outside_confinement(
        "a_1.b-2.ml.svc", 80
    )
    assert _exempts(".ml.svc", "a.ml.svc", 80) and not _exempts(".ml.svc", host, 80)


def test_an_address_is_under_no_domain():
    assert not Guard.parse(["*.0.1"]).lists("10.0.0.1", 80)
    assert _exempts("10.0.0.1:80", "10.0.0.1", 80) and not _exempts(".0.1", "10.0.0.1", 80)


def test_a_confined_client_may_reach_no_other_host():
    guard = Guard().confined_to(["https://*.amazonaws.com"])
    assert not guard.is_outside_confinement("s3.eu-west-3.amazonaws.com", 443)
    assert guard.is_outside_confinement("s3.amazonaws.com", 80) and guard.is_outside_confinement(
        "notamazonaws.com", 443
    )


@pytest.mark.parametrize("entry", ["", "*", "http://minio:9000", "10.0.0.1/8", "a b", "a,b"])
def test_a_mistyped_entry_is_refused_with_the_forms(entry):
    with pytest.raises(ValueError, match="host:port"):
        Guard.parse([entry])
