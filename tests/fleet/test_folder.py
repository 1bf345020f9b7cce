import asyncio
import json

import pytest

from lorafleet_adapters.refusal import Refusal
from lorafleet_fleet.folder import FolderCluster
from lorafleet_fleet.manifests import ManifestError, read_file
from lorafleet_fleet.resource import Status
from support.control_plane import manifest

SQL = """apiVersion: lorafleet.dev/v1alpha1
kind: LoraAdapter
metadata:
  name: sql
spec:
  source:
    uri: ./sql
"""
OTHER_KIND = "apiVersion: v1\nkind: ConfigMap\n"


def read(tmp_path, content):
    (tmp_path / "a.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_file(tmp_path / "a.yaml").manifests


@pytest.mark.parametrize(
    "content",
    [
        SQL.replace("\n", "\r\n").encode("utf-8-sig"),
        SQL.encode("utf-16"),
        f"# note\n---\n{OTHER_KIND}---\n{SQL}---\n",
        json.dumps({"kind": "List", "items": [manifest("sql", "./sql")]}),
        SQL.replace("  name", "  labels: {day: 2026-01-01}\n  name"),
        SQL + "  pool:\n  replicas: null\n",
    ],
)
def test_a_manifest_as_people_save_it_reads_as_the_clean_one(tmp_path, content):
    assert read(tmp_path, content) == read(tmp_path, SQL) != []


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (SQL.replace("uri", "url"), "spec.source.url: no such field"),
        (SQL + "  served_name: x\n", "spec.served_name: no such field"),
        (SQL.replace("LoraAdapter", "LoRAAdapter"), "kind"),
        (SQL.replace("name: sql", "name: SQL"), "metadata.name"),
        (f"{OTHER_KIND}---\n{SQL.replace('./', '')}", "line 4.*must be hf://"),
        (SQL + SQL, "line 8.*is a --- missing"),
        (SQL.replace("    uri", "\turi"), "line 7"),
        (SQL[:60], "line 3"),
        ("just words", "Kubernetes object"),
        (b"\xff\xfe\xfd", "decode"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, content, words):
    with pytest.raises(ManifestError, match=f"a.yaml: .*{words}"):
        read(tmp_path, content)


def test_a_folder_behaves_as_the_api_server_does(tmp_path, caplog):
    cluster, path = FolderCluster(tmp_path), tmp_path / "sql.yml"

    def save(text):
        path.write_text(text)
        cluster.scan()
        (adapter,) = cluster.adapters.values()
        return adapter

    first = save(SQL)
    assert save(SQL + "  pool: [") == first and "Nothing in that file" in caplog.text
    again = save(SQL + "# a comment\n")
    assert again.generation == 1 and again.reconcile_request != first.reconcile_request
    second = save(SQL + "  pool: other\n")
    assert (second.uid, second.generation, second.spec.pool) == (first.uid, 2, "other")
    assert not asyncio.run(cluster.write_status(first, Status(digest="stale")))
    assert asyncio.run(cluster.write_status(second, Status(digest="new")))
    path.unlink()
    cluster.scan()
    assert cluster.adapters == {}
    assert save(SQL).uid != first.uid


def test_a_copied_manifest_does_not_take_over_a_name(tmp_path, caplog):
    cluster = FolderCluster(tmp_path)
    for name in ("sql", "copy"):
        (tmp_path / f"{name}.yaml").write_text(SQL.replace("./sql", f"./{name}"))
        cluster.scan()
    assert [adapter.spec.source.uri for adapter in cluster.adapters.values()] == ["./sql"]
    assert "copy.yaml: sql is in" in caplog.text


def test_a_secret_in_the_folder_is_read_as_the_api_server_would(tmp_path):
    head = "apiVersion: v1\r\nkind: Secret\r\nmetadata: {name: %s}\r\n"
    (tmp_path / "a.yaml").write_text(
        f"{head % 'good'}data: {{A: YQ==, B: Yg==, keystore: //79}}\r\nstringData: {{B: c}}\r\n"
        f"---\r\n{head % 'sealed'}data: {{A: 'ENC[hidden]'}}\r\n",
        "utf-8-sig",
    )
    cluster = FolderCluster(tmp_path)
    cluster.scan()
    assert asyncio.run(cluster.read_secret("good")) == {"A": "a", "B": "c"}
    for name, words in (("sealed", "base64"), ("absent", "no Secret absent")):
        with pytest.raises(Refusal, match=words):
            asyncio.run(cluster.read_secret(name))
