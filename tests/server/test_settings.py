import os

import pytest

from lorafleet_server.engine import settings

V1 = ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us", "memory/memory.limit_in_bytes"]


@pytest.mark.parametrize(
    ("files", "limited"),
    [
        ({"cpu.max": "250000 100000", "memory.max": "4096"}, True),
        ({"cpu.max": "max 100000", "memory.max": "max"}, False),
        (dict(zip(V1, ["250000", "100000", "4096"], strict=True)), True),
        (dict(zip(V1, ["-1", "100000", str(2**63)], strict=True)), False),
    ],
)
def test_a_containers_limits_are_found_in_either_kind_of_cgroup(
    files, limited, tmp_path, monkeypatch
):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(settings, "CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert settings.usable_cores() == (3 if limited else 64)
    assert (settings.usable_host_bytes() == 4096) == limited
