from lorafleet_fleet.folder import FolderCluster
from lorafleet_operator.secrets import Secrets
from support.fleets import adapter


def test_a_lost_version_is_fetched_again_with_its_own_objects_signature(tmp_path):
    cluster = FolderCluster(tmp_path)
    for name in ("other", "sql"):
        cluster.adapters[name] = adapter(name, source={"uri": f"https://host/a.zip?sig={name}"})
    asked, secrets = cluster.adapters["sql"].spec.source, Secrets(cluster, None)
    assert secrets.as_asked(asked.shown(), "sql") == asked
    earlier = asked.model_copy(update={"uri": "https://host/old.zip"})
    assert secrets.as_asked(earlier, "sql") == earlier
