"""`lorafleet up` tries a refused adapter again when its files change, and at no other time."""

import asyncio
import json
import shutil

import pytest

from lorafleet.local import source_watcher
from lorafleet_fleet.cluster.folder import FolderCluster
from lorafleet_fleet.resource import Condition, SourceSpec, Status
from lorafleet_fleet.serving.lifecycle import first_to_end
from support.control_plane import manifest
from support.hub import Hub


@pytest.fixture
def retries(tmp_path, monkeypatch):
    """Gives how many retries there had been before `change`, and after it."""
    monkeypatch.setattr(source_watcher, "_POLL_SECONDS", 0.005)

    async def story(cluster, reason, change, expected, served, counts):
        (first,) = cluster.adapters.values()
        if reason:
            fields = {"message": "", "observed_generation": 1, "last_transition_time": ""}
            stalled = Condition(type="Stalled", status="True", reason=reason, **fields)
            await cluster.write_status(first, Status(conditions=[stalled], source=served))
        await asyncio.sleep(0.1)
        counts.append(cluster.adapters[first.uid].generation - 1)
        change()
        async with asyncio.timeout(30):
            while cluster.adapters[first.uid].generation <= expected:
                await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        counts.append(cluster.adapters[first.uid].generation - 1)
        # A new value would fetch the source that is served too, beside a canary that failed.
        assert cluster.adapters[first.uid].reconcile_request == first.reconcile_request

    def run(uri, reason, change, expected, served=None):
        (tmp_path / "a.yaml").write_text(json.dumps(manifest("a", uri)))
        cluster, counts = FolderCluster(tmp_path), []
        cluster.scan()
        watch = source_watcher.SourceWatcher(cluster, tmp_path).run()
        source = served and SourceSpec(uri=served)
        asyncio.run(first_to_end(watch, story(cluster, reason, change, expected, source, counts)))
        return counts

    return run


@pytest.mark.parametrize(
    ("reason", "served", "expected"),
    [
        ("SourceNotFound", None, 1),
        ("InvalidAdapter", None, 1),
        ("SourceNotFound", "./earlier", 1),
        ("InvalidAdapter", "./a", 0),
        (None, "./a", 0),
    ],
)
def test_new_files_are_fetched_once_and_only_from_a_refused_source_that_serves_nothing(
    retries, adapters, tmp_path, reason, served, expected
):
    def copy():
        shutil.copytree(adapters["plain"], tmp_path / "a", dirs_exist_ok=True)

    if reason != "SourceNotFound":
        copy()
    assert retries("./a", reason, copy, expected, served) == [0, expected]


def test_a_repository_that_appears_on_the_hub_is_fetched(retries, adapters, monkeypatch):
    with Hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)

        def publish():
            hub.publish("acme/a", adapters["plain"])

        assert retries("hf://acme/a", "SourceNotFound", publish, 1) == [0, 1]
