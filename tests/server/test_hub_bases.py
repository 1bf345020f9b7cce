"""A base from the Hub: its download, its identity, and the commit that its pool has pinned."""

import asyncio
import hashlib
import json
import re
import shutil
import time
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
from huggingface_hub import constants, snapshot_download
from huggingface_hub.utils import _cache_assets
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from lorafleet import cli
from lorafleet_fleet import pool_record as records
from lorafleet_fleet.serving.lifecycle import StartupError
from lorafleet_server import pod
from lorafleet_server.engine.settings import EngineSettings
from lorafleet_server.models.loading import hub as downloads
from lorafleet_server.models.loading import identity
from lorafleet_server.models.loading.identity import hash_weights
from lorafleet_server.models.loading.locate import locate
from lorafleet_server.models.spec import ModelError
from lorafleet_server.sidecar.architecture import describe_any
from lorafleet_server.text.parsing.settings import Parsers
from support import models
from support.hub import Hub

pytestmark = pytest.mark.slow

NAME = "acme/base"


class HubOfBases(Hub):
    """With the listing that `snapshot_download` uses."""

    def serve(self, request):
        if not (tree := re.fullmatch(r"/api/models/([^/]+/[^/]+)/tree/([^/]+)/?", request.path)):
            return super().serve(request)
        if tree[2] not in self.repos[tree[1]]:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        listing = [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in self.repos[tree[1]][tree[2]][1].items()
        ]
        return 200, {}, json.dumps(listing).encode()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HubOfBases() as server:

        def download(*arguments, **options):
            where = {"endpoint": server.url, "cache_dir": tmp_path / "cache", "token": False}
            return snapshot_download(*arguments, **options, **where)

        monkeypatch.setattr(downloads, "snapshot_download", download)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(_cache_assets, "HF_ASSETS_CACHE", tmp_path / "assets")
        yield server


@pytest.fixture
def copy(base, tmp_path):
    return shutil.copytree(base, tmp_path / "copy")


def change_one_weight(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.down_proj.weight"][-1, -1] += 1
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def start(**flags):
    """A pod's description of its base, and the pins that it offers."""
    settings = dict.fromkeys(["revision", "tokenizer", "quantization", "chat_template"])
    settings |= {"model": NAME, "parsers": Parsers(), "served_model_names": []}
    settings["engine"] = EngineSettings()
    return asyncio.run(pod._load_base(SimpleNamespace(**settings | flags), mock.AsyncMock()))[1:]


def test_the_weights_hash_follows_every_weight_and_not_the_shards(base, copy, tmp_path):
    sharded = models.make_base(tmp_path / "sharded", shard_size="100KB")
    change_one_weight(copy)
    assert locate(str(base)).fingerprint == locate(str(copy)).fingerprint
    assert hash_weights(base) == hash_weights(sharded) != hash_weights(copy)


def test_a_file_of_the_hubs_cache_is_hashed_once_and_as_its_folder_is(hub, base, monkeypatch):
    commit, expected = hub.publish(NAME, base), hash_weights(base)
    assert hash_weights(locate(NAME).folder) == expected
    monkeypatch.setattr(identity, "_hash_tensors", None)
    beside_vllm = describe_any(NAME, "base")
    assert (beside_vllm.identity["weights"], beside_vllm.commit) == (expected, commit)


def test_the_shards_that_the_index_names_and_named_templates_are_all_that_is_taken(hub, tmp_path):
    folder = models.make_base(tmp_path / "sharded", shard_size="100KB")
    expected = hash_weights(folder)
    for path in list(folder.glob("model-*.safetensors")):
        path.rename(folder / path.name.replace("model-", "ft[0]-"))
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-0', '"ft[0]-0'))
    for extra in ("additional_chat_templates/tool_use.jinja", "onnx/a.json", "model_2.safetensors"):
        (folder / extra).parent.mkdir(exist_ok=True)
        (folder / extra).write_text(models.TEMPLATE + "{{ tools }}")
    hub.publish(NAME, folder)
    assert start()[0].identity["weights"] == expected
    taken = {name for _, _, name in hub.downloads}
    assert "additional_chat_templates/tool_use.jinja" in taken
    assert not taken & {"onnx/a.json", "model_2.safetensors"}


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [({"RateLimit": '"api";r=0;t=200'}, 200), ({"Retry-After": "90"}, 90), ({}, 1)],
)
def test_a_download_waits_out_a_429_as_its_headers_say(hub, base, monkeypatch, headers, seconds):
    pauses = []
    monkeypatch.setattr(downloads, "time", SimpleNamespace(sleep=pauses.append))
    commit = hub.publish(NAME, base)
    hub.intercept = lambda _: None if pauses else (429, headers, b"")
    assert locate(NAME).commit == commit
    assert len(pauses) == 1 and seconds <= pauses[0] <= seconds * 1.2


def test_a_limit_that_never_lifts_ends_in_an_error_that_names_it(hub, monkeypatch):
    pauses = []
    monkeypatch.setattr(downloads, "time", SimpleNamespace(sleep=pauses.append))
    hub.intercept = lambda _: (429, {"Retry-After": "300"}, b"")
    with pytest.raises(ModelError, match="429"):
        locate(NAME)
    assert 1400 < sum(pauses) <= 1800


def test_a_pod_loads_its_pools_commits_until_a_person_names_another(
    hub, copy, tmp_path, monkeypatch
):
    record = tmp_path / "record"
    record.mkdir()
    monkeypatch.setenv(records.VARIABLE, str(record))
    first, words = hub.publish(NAME, copy), hub.publish("acme/words", copy)
    before, pins = start(tokenizer="acme/words")
    assert pins == records.pin(NAME, None, first) | records.pin("acme/words", None, words)
    for key, commit in pins.items():
        (record / key).write_text(commit)

    change_one_weight(copy)
    (copy / "chat_template.jinja").write_text("Be brief." + models.TEMPLATE)
    second = hub.publish(NAME, copy)
    hub.publish("acme/words", copy)
    shutil.rmtree(tmp_path / "cache")
    assert start(tokenizer="acme/words") == (before, pins)
    after, _ = start(revision="main")
    assert after.commit == second
    differs = {part for part, value in after.identity.items() if before.identity[part] != value}
    assert differs == {"weights", "chat template"}

    del hub.repos[NAME][first]
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(StartupError, match=f"{first}, which its pool has pinned"):
        start()


def test_a_429_at_any_call_leaves_no_file_out(hub, copy, tmp_path, monkeypatch):
    """The client answers some failures with whatever part of the snapshot it has."""
    monkeypatch.setattr(time, "sleep", lambda _: None)
    (copy / "additional_chat_templates").mkdir()
    (copy / "additional_chat_templates/tool_use.jinja").write_text(models.TEMPLATE)
    hub.publish(NAME, copy)
    calls = Counter()

    def every_other(request):
        calls[key := (request.method, request.path)] += 1
        return (429, {}, b"") if calls[key] % 2 else None

    hub.intercept = every_other
    taken = locate(NAME).folder
    assert {p.name for p in taken.rglob("*")} == {p.name for p in copy.rglob("*")}


def test_merge_and_check_take_the_revision_that_the_adapter_pins(hub, copy, adapters, tmp_path):
    def run(*arguments):
        return CliRunner().invoke(cli.app, list(map(str, arguments)), catch_exceptions=False)

    def last_norm(folder):
        shards = map(load_file, folder.glob("*.safetensors"))
        return next(s["model.norm.weight"] for s in shards if "model.norm.weight" in s).tolist()

    hub.publish(NAME, copy, "v1")
    hub.publish(NAME, models.make_base(tmp_path / "does-not-fit", intermediate_size=8))
    config = {"base_model_name_or_path": NAME, "revision": "v1"}
    adapter = models.edited(adapters["plain"], tmp_path / "a", config)
    assert run("check", adapter).exit_code == run("check", adapter, "--base", NAME).exit_code == 0
    assert "BaseModelMismatch" in run("check", adapter, "--revision", "main").stdout
    assert run("merge", adapter, "--output", tmp_path / "merged").exit_code == 0
    assert last_norm(tmp_path / "merged") == last_norm(copy)
