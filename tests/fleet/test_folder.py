import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lorafleet_adapters.refusal import Refusal
from lorafleet_fleet.cluster.folder import FolderCluster
from lorafleet_fleet.manifests.manifest import ManifestError, read_file
from lorafleet_fleet.resource import Status
from support.control_plane import manifest
from support.fuzz import EXAMPLES, damaged
from support.repositories import SQL

OTHER_KIND = "apiVersion: v1\nkind: ConfigMap\n"
SECRET = "apiVersion: v1\nkind: Secret\nmetadata: {name: hub}\nstringData:\n  HF_TOKEN: %s\n"
LIST = "kind: List\nitems:\n- kind: ConfigMap\n- " + SQL.replace("\n", "\n  ")
LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
YAML_PIECES = [*'{["\n\t\0~1%', "&a ", "*a", "!!int ", "!!bool ", "<<: ", "? ", "- ", ": ", "---"]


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
        f"\ufeff{OTHER_KIND}---\n\ufeff{SQL}",
        SQL.replace("  name", "  namespace: ml\n  creationTimestamp: null\n  name").rstrip(),
        LIST,
    ],
)
def test_a_manifest_as_people_save_it_reads_as_the_clean_one(tmp_path, content):
    assert read(tmp_path, content) == read(tmp_path, SQL) != []


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (SQL.replace("uri", "url"), "line 7: spec.source.url: no such field"),
        (LIST.replace("uri", "url"), "line 10: spec.source.url: no such field"),
        (LIST.replace("items", "item"), "line 1: a List needs"),
        (SQL + "  replcas:\n", "line 8: spec.replcas: no such field"),
        (SQL.replace("  name", "  lables: {}\n  name"), "line 4: metadata.lables: no such"),
        (SECRET.replace("stringData", "stringdata") % "x", "line 4: stringdata: no such field"),
        (SECRET % "0123", "line 5: stringData.HF_TOKEN: .*string"),
        (SQL.replace("name: sql", "name: {{ name }}"), "line 4: .*template"),
        ("kind: LoraAd", "line 1"),
        (SQL + "\0\0\0", "line 8: .*control character"),
        (f"{SQL}# café".encode("latin-1"), "line 8: .*UTF-8"),
        pytest.param(LAUGHS, "aliases expand too far", id="laughs"),
        pytest.param("- " * 2000, "line 1: .*nested", id="deep"),
        (SQL + "  served_name: x\n", "spec.served_name: no such field"),
        (SQL.replace("LoraAdapter", "LoRAAdapter"), "kind"),
        (SQL.replace("name: sql", "name: SQL"), "metadata.name"),
        (f"{OTHER_KIND}---\n{SQL.replace('./', '')}", "line 10.*must be hf://"),
        (SQL + SQL, "line 8.*is a --- missing"),
        (SQL.replace("    uri", "\turi"), "line 7: it has a tab"),
        (SECRET.replace("Secret", "secret") % "x", "line 2: kind"),
        (SQL[:60], "line 3"),
        ("just words", "Kubernetes object"),
        (b"\xff\xfe\xfd", "not Unicode"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, content, words):
    with pytest.raises(ManifestError, match=f"a.yaml: .*{words}"):
        read(tmp_path, content)


@pytest.mark.parametrize("value", ["*hunter2", "!hunter2 x", "!!int hunter2", "!a!hunter2 x"])
def test_a_mistake_in_a_secret_does_not_show_its_value(tmp_path, value):
    with pytest.raises(ManifestError, match=r"line \d.*quotes") as caught:
        read(tmp_path, SECRET % value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.slow
@settings(max_examples=3 * EXAMPLES)
@given(
    damaged(
        f"{SECRET % 'x'}---\n{LIST}".encode(),
        pieces=st.sampled_from(YAML_PIECES).map(str.encode) | st.binary(max_size=2),
    )
)
def test_a_damaged_manifest_is_read_or_refused_with_a_line(tmp_path, content):
    try:
        read(tmp_path, content)
    except ManifestError as error:
        assert "a.yaml: line " in str(error)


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
    assert asyncio.run(cluster.read_secret("", "good")) == {"A": "a", "B": "c"}
    for name, words in (("sealed", "base64"), ("absent", "no Secret absent")):
        with pytest.raises(Refusal, match=words):
            asyncio.run(cluster.read_secret("", name))
