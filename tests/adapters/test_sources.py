import asyncio
import os
import shutil
import signal
import threading
from pathlib import Path

import huggingface_hub
import pytest

from lorafleet_adapters import limits
from lorafleet_adapters.pipeline import Pipeline
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources import files, folder
from lorafleet_adapters.sources.fetching import fetched, get_revision
from lorafleet_adapters.sources.location import Source, trusted_source
from lorafleet_adapters.sources.revisions import changed_files
from lorafleet_adapters.storage.store import Store
from support import models
from support.hub import Hub
from support.models import CONFIG, WEIGHTS
from support.processes import free_port
from support.sources import ADAPTER, download, written

pytestmark = pytest.mark.slow


@pytest.fixture
def hub(monkeypatch):
    with Hub() as server:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield server


@pytest.fixture
def prepare(described, tmp_path):
    """Gives a `Prepared` or a `Refusal`."""
    with asyncio.Runner() as runner:
        line = Pipeline(Store(tmp_path / "store"))

        def run(source):
            try:
                return runner.run(line.prepare(source, described))
            except Refusal as refusal:
                return refusal

        run.pipeline, run.runner = line, runner
        yield run
        runner.run(line.close())


def reason_for(source):
    with pytest.raises(Refusal) as caught:
        folder.get_revision(source)
    return caught.value.reason


def test_the_hub_gives_only_the_needed_files_of_one_commit(hub, prepare, adapters, tmp_path):
    repo = models.edited(adapters["plain"], tmp_path / "repo", files={"optimizer.pt": "big"})
    shutil.copytree(adapters["rank1"], repo / "small")
    commit = hub.publish("acme/sql", repo)
    hub.publish("acme/sql", adapters["rank65"], branch="next")

    found = prepare(trusted_source("acme/sql/"))  # with the trailing slash that broke vLLM
    assert hub.downloads == [("acme/sql", commit, CONFIG), ("acme/sql", commit, WEIGHTS)]
    assert found.revision == commit and prepare.pipeline.store.holds(found.digest)
    assert found.digest == prepare(trusted_source(str(adapters["plain"]))).digest
    assert prepare(Source("hf://acme/sql", revision="next")).summary.rank == 65
    assert prepare(Source("hf://acme/sql", subfolder="small/")).summary.rank == 1
    assert prepare(Source("hf://acme/sql/small")).summary.rank == 1


@pytest.mark.parametrize(
    ("source", "fault", "reason"),
    [
        (Source("hf://acme/typo"), None, Reason.SOURCE_NOT_FOUND),
        (Source("hf://acme/no spaces"), None, Reason.SOURCE_NOT_FOUND),
        (Source("hf://acme/sql", revision="typo"), None, Reason.SOURCE_NOT_FOUND),
        (Source("hf://acme/sql", subfolder="typo"), None, Reason.SOURCE_NOT_FOUND),
        (Source("hf://acme/sql"), (401, "GatedRepo"), Reason.SOURCE_FORBIDDEN),
        (Source("hf://acme/sql"), (500, ""), Reason.SOURCE_UNAVAILABLE),
        (Source("ftp://key:secret@host/sql"), None, Reason.UNSUPPORTED_FEATURE),
    ],
)
def test_a_source_that_fails_says_whether_a_retry_may_help(
    hub, prepare, adapters, source, fault, reason
):
    hub.publish("acme/sql", adapters["plain"])
    hub.faults["acme/sql"] = fault
    found = prepare(source)
    assert (found.reason, found.retry) == (reason, reason == Reason.SOURCE_UNAVAILABLE)
    assert "secret" not in found.message


def test_a_hub_that_is_down_is_a_passing_fault(prepare, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{free_port()}")
    assert prepare(Source("hf://acme/sql")).reason == Reason.SOURCE_UNAVAILABLE


def test_sources_that_hang_delay_no_other(hub, prepare, adapters, described):
    hub.faults["acme/slow"] = gate = threading.Event()

    async def race():
        slow = Source("hf://acme/slow")
        stuck = [asyncio.create_task(prepare.pipeline.prepare(slow, described)) for _ in range(20)]
        found = await prepare.pipeline.prepare(trusted_source(str(adapters["plain"])), described)
        assert found.summary.rank == 4 and not any(task.done() for task in stuck)
        gate.set()
        await asyncio.gather(*stuck, return_exceptions=True)

    prepare.runner.run(race())


def test_a_worker_is_reused_and_one_that_hangs_is_replaced(prepare, adapters, monkeypatch):
    source = trusted_source(str(adapters["plain"]))
    first = prepare(source)
    (worker,) = prepare.pipeline._validators._idle
    assert prepare(source) == first and prepare.pipeline._validators._idle == [worker]
    os.kill(worker.pid, signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setenv(limits.VARIABLE, "validationSeconds=0.2")
        assert "more than 0.2 seconds" in prepare(source).message
    assert prepare(source) == first and worker.returncode is not None
    assert [path.name[:7] for path in prepare.pipeline.store.folder.iterdir()] == ["sha256-"]


def test_a_manifests_path_cannot_leave_its_root(adapters, tmp_path):
    root, outside = tmp_path / "root", adapters["plain"]
    inside = shutil.copytree(outside, root / "inside")
    (root / "link").symlink_to(outside)
    linked = models.edited(outside, root / "linked", files={WEIGHTS: None})
    (linked / WEIGHTS).symlink_to(outside / WEIGHTS)
    for uri in ("./inside", "./inside/", f"file://{inside}"):
        assert download(uri, root=root)[0][WEIGHTS] == (inside / WEIGHTS).read_bytes()
    for uri in (f"file://{outside}", "./..", "./../nothing", "./link", "./linked"):
        assert reason_for(Source(uri, root=root)) == Reason.SOURCE_FORBIDDEN
    assert reason_for(Source(f"file://{inside}")) == Reason.SOURCE_FORBIDDEN


@pytest.mark.parametrize("path", ["nowhere", f"plain/{CONFIG}", "x" * 5000, "a\0b"])
def test_a_path_that_is_no_folder_is_not_found(adapters, path):
    source = Source(f"./{path}", root=adapters["plain"].parent)
    assert reason_for(source) == Reason.SOURCE_NOT_FOUND


def test_a_bare_name_is_a_path_if_it_exists_and_else_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs/sql").mkdir(parents=True)
    assert trusted_source("runs/sql").uri == f"file://{tmp_path}/runs/sql"
    assert trusted_source("acme/sql").uri == "hf://acme/sql"
    assert trusted_source("./sql").uri == f"file://{tmp_path}/sql"


def test_a_lone_checkpoint_is_found():
    listing = {f"checkpoint-9/{CONFIG}": 1, f"checkpoint-9/{WEIGHTS}": 1, "README.md": 1}
    assert str(files.choose(listing, "here")[0]) == "checkpoint-9"


@pytest.mark.parametrize(
    ("listing", "message"),
    [
        ({f"a/{CONFIG}": 1, f"b/{CONFIG}": 1}, "InvalidAdapter: .*a, b.*subfolder"),
        ({CONFIG: 1}, "InvalidAdapter: .*no adapter_model"),
        ({WEIGHTS: 1, f"a/{CONFIG}": 1}, "InvalidAdapter: .*no adapter_config"),
        ({"config.json": 1, "model.safetensors": 1}, "InvalidAdapter: .*whole model"),
        ({CONFIG: 1, "adapter_model.pt": 1}, "UnsupportedFeature: .*torchtune"),
        ({CONFIG: 1, WEIGHTS: 1 << 40}, "TooLarge"),
    ],
)
def test_a_listing_is_judged_before_any_download(listing, message):
    with pytest.raises(Refusal, match=message):
        files.choose(listing, "here")


def test_a_folders_revision_follows_its_adapters_files_only(tmp_path):
    source = trusted_source(str(written(tmp_path, ADAPTER)))
    served = download(source.uri, trusted=True)[1]
    written(tmp_path, {"optimizer.pt": b"state"})
    assert asyncio.run(get_revision(source)) == served
    written(tmp_path, {CONFIG: b'{"r": 16}'})
    assert changed_files(served, folder.get_revision(source)) == {CONFIG}
    written(tmp_path, {WEIGHTS: b"longer than the first"})
    assert changed_files(served, folder.get_revision(source)) == {CONFIG, WEIGHTS}


def test_a_folder_that_changes_while_it_is_read_is_tried_again(
    prepare, adapters, described, tmp_path
):
    saved = shutil.copytree(adapters["plain"], tmp_path / "sql")

    async def overtaken():
        async with fetched(trusted_source(str(saved))) as found:
            (saved / WEIGHTS).write_bytes(b"half")
            await prepare.pipeline.validate(found, described)

    with pytest.raises(Refusal, match=r"SourceUnavailable: .* changed while it was read"):
        prepare.runner.run(overtaken())
