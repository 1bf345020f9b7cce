import pytest

from lorafleet_fleet.serving.lifecycle import StartupError
from lorafleet_fleet.tenants import Quota, Tenant
from lorafleet_fleet.tenants_file import read_tenants

SAVED = """\
team-a:
  bareNames: true
  quota: {adapters: 0, bytes: 1.5Gi, concurrentRequests: 8}
team-b:
---
"123": {volumes: true, operatorIdentity: true, quota: {bytes: 100}}
---
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_people_save_it(tmp_path, encoding):
    (file := tmp_path / "tenants.yml").write_text(SAVED, encoding, newline="\r\n")
    quota = Quota(adapters=0, bytes=3 << 29, concurrent_requests=8)
    assert read_tenants(file) == {
        "team-a": Tenant(bare_names=True, quota=quota),
        "team-b": Tenant(),
        "123": Tenant(volumes=True, operator_identity=True, quota=Quota(bytes=100)),
    }


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a:\n  quota:\n    adaptors: 1", "line 3: a.quota.adaptors: no such field"),
        ("a:\n  bare_names: true", "line 2: a.bare_names: no such field"),
        ("a:\n  volumes: tr", "line 2: a.volumes: .*boolean"),
        ("a:\n  quota:\n    adapters:", "line 3: a.quota.adapters: has no value"),
        ("a:\n  quota:", "line 2: a.quota: must be a mapping"),
        ("a:\n  quota: {bytes: 10GB}", "line 2: a.quota.bytes: .*10Gi"),
        ("a:\n  quota: {adapters: true}", "line 2: a.quota.adapters: .*integer"),
        ("a:\n  quota: {concurrentRequests: 0}", "line 2: a.quota.concurrentRequests"),
        ("a:\n  quota: {bytes: 1", "line 2"),
        ("tenants:\n  a: {}", "line 2: tenants.a: no such field"),
        ("a: {}\nTeam_B: {}", "line 2: a namespace is"),
        ("a: {}\n7: {}", "line 2: a namespace is"),
        ("a: {}\n---\na: {}", "line 3: 'a' is given twice"),
        ("- a", "line 1: it must map"),
        ("# to do\n", "it is empty"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, text, words):
    (file := tmp_path / "tenants.yaml").write_text(text)
    with pytest.raises(StartupError, match=words):
        read_tenants(file)
