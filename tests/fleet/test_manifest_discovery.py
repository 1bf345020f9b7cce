"""A folder as a GitOps repository has it, and manifests as they come from a web page."""

import json

import pytest

from lorafleet_adapters.refusal import Refusal
from lorafleet_adapters.sources import folder
from lorafleet_adapters.sources.location import Source
from lorafleet_fleet.cluster.folder import FolderCluster
from lorafleet_fleet.manifests.manifest import ManifestError, parse
from support.control_plane import manifest
from support.repositories import OTHERS, SQL, write

NBSP = "\u00a0"


def names(cluster):
    cluster.scan()
    return sorted(adapter.name for adapter in cluster.adapters.values())


def test_manifests_at_any_depth_are_applied_and_other_yaml_is_passed_over(tmp_path, caplog):
    caplog.set_level("INFO")
    write(tmp_path, OTHERS | {"base/sql.yaml": SQL, "a/b/c.YML": json.dumps(manifest("c", "./c"))})
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    cluster = FolderCluster(tmp_path)
    assert names(cluster) == ["c", "sql"] and cluster.invalid == {}
    assert {adapter.spec.replicas for adapter in cluster.adapters.values()} == {2}
    for words in ("kustomize's own", "Helm", "no LoraAdapter", "loop: links"):
        assert words in caplog.text


def test_a_file_is_a_patch_only_while_a_kustomization_names_it(tmp_path):
    cluster = FolderCluster(tmp_path)
    write(tmp_path, {"sql.yaml": SQL, "Kustomization": "patches: [{path: ./sql.yaml}]"})
    assert names(cluster) == []
    write(tmp_path, {"Kustomization": "resources: [sql.yaml]"})
    assert names(cluster) == ["sql"]


def test_a_file_is_invalid_until_it_is_mended_and_its_adapters_stay_meanwhile(tmp_path):
    cluster, path = FolderCluster(tmp_path), tmp_path / "team" / "sql.yaml"
    write(tmp_path, {"team/sql.yaml": SQL})
    cluster.scan()
    write(tmp_path, {"team/sql.yaml": "just words", "twin.yaml": SQL})
    assert names(cluster) == ["sql"]
    assert "line 1" in cluster.invalid[str(path)]
    assert "already" in cluster.invalid[str(tmp_path / "twin.yaml")]
    write(tmp_path, {"team/sql.yaml": SQL})
    (tmp_path / "twin.yaml").unlink()
    assert names(cluster) == ["sql"] and cluster.invalid == {}


@pytest.mark.parametrize(
    "text",
    [
        SQL.replace("kind: LoraAdapter\n", ""),
        SQL.replace("kind", "Kind"),
        SQL.partition("LoraAdapter\n")[2],
        SQL.replace("spec:", "---\nspec:"),
        SQL + "---\n  replicas: 3\n",
        "- " + SQL.replace("\n", "\n  "),
        SQL[:20],
    ],
)
def test_a_damaged_manifest_is_never_taken_for_another_programs_yaml(tmp_path, text):
    write(tmp_path, {"a.yaml": text})
    cluster = FolderCluster(tmp_path)
    assert names(cluster) == [] and list(cluster.invalid) == [str(tmp_path / "a.yaml")]


@pytest.mark.parametrize("space", [NBSP, "\u202f", "\u3000"])
def test_an_odd_space_in_place_of_any_plain_one_is_named_with_its_line(space):
    text = f"# a{space}comment\n{SQL}  checks:\n  - prompt: a\n    matches: b\n  pool: c\n"
    spaces = [at for at, character in enumerate(text) if character == " " and at > 2]
    ends = [at for at, character in enumerate(text[: text.index("  checks")]) if character == "\n"]
    cases = [(at, text[:at] + space + text[at + 1 :]) for at in spaces]
    for at, damaged in cases + [(at, text[:at] + space + text[at:]) for at in ends[1:]]:
        line = text.count("\n", 0, at) + 1
        with pytest.raises(ManifestError, match=rf"line {line}: .* space \(U\+{ord(space):04X}\)"):
            parse(damaged.encode(), "a.yaml")


def test_a_non_breaking_space_is_text_where_text_is_meant_and_hides_no_other_mistake(tmp_path):
    text = SQL + f"  checks: [{{prompt: Quoi{NBSP}!{NBSP}, matches: a}}]  # oui{NBSP}\n"
    assert parse(text.encode(), "").manifests[0].spec.checks[0].prompt == f"Quoi{NBSP}!{NBSP}"
    with pytest.raises(ManifestError, match=r"spec\.source\.url: no such field"):
        parse(text.replace("uri", "url").encode(), "")
    (quoted,) = parse(SQL.replace("./sql", f'"./sql{NBSP}"').encode(), "").manifests
    with pytest.raises(Refusal, match="is a non-breaking space"):
        folder.get_revision(Source(quoted.spec.source.uri, root=tmp_path))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('replicas: "2"', "spec.replicas: .*without quotes"),
        ('suspend: "false"', "spec.suspend: .*without quotes"),
        ('canary: {source: {uri: ./b}, percent: "5"}', "spec.canary.percent: .*without quotes"),
        ("servedName: 2024", "spec.servedName: .*Put it in quotes"),
    ],
)
def test_quotes_that_the_api_server_would_mind_are_named(line, words):
    with pytest.raises(ManifestError, match=f"line 8: {words}"):
        parse(f"{SQL}  {line}\n".encode(), "a.yaml")
