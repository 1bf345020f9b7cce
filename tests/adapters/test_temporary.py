import tempfile

from lorafleet_adapters.storage.temporary import temporary_folder


def test_a_folder_that_is_in_use_or_not_ours_stays_and_an_abandoned_one_goes(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name in ("swept-abandoned", "other"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").touch()
    (tmp_path / "swept-link").symlink_to(tmp_path / "other")
    with temporary_folder("swept-live-") as live, temporary_folder("swept-"):
        assert live.exists() and not (tmp_path / "swept-abandoned").exists()
    assert {path.name for path in tmp_path.iterdir()} == {"other", "swept-link"}
    assert (tmp_path / "other" / "file").exists()
