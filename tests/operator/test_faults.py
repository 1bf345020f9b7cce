"""Disks that are wiped, rot or fill, and pods that hang or pass their address on.

Through each fault, what was serving goes on answering as PEFT does, and then all heals by itself.
"""

import contextlib
import os
import resource
import shutil
import signal

import psutil
import pytest

from lorafleet_adapters.storage.store import OWNERS, Store, file_name
from support import models
from support.fronts import Garbler
from support.models import answers_as
from support.processes import Server, eventually

pytestmark = pytest.mark.slow

POOL = "lorafleet.dev/pool"


@pytest.fixture(scope="module")
def pod_options():
    return ["--adapter-memory-bytes", "650000"]  # which rank65 fills


def store_of(fleet):
    return Store(fleet.folder / "store")


def holder_of(fleet, digest):
    (pod,) = (pod for pod in fleet.pods if digest in pod.pins())
    return pod


def disk_of(fleet, pod, digest):
    copies = fleet.folder.glob(f"tmp/{pod.log.stem}/*/{file_name(digest)}")
    return Store(max(copies, key=lambda path: path.stat().st_mtime).parent)


def unpin(pod, digest):
    pod.http.delete(f"/admin/adapters/{digest}").raise_for_status()


def rot(store, digest):
    with store.path(digest).open("r+b") as file:
        file.seek(-400, os.SEEK_END)
        file.write(bytes(400))


def wait_for_refusal(fleet, name, reason, words):
    """One that will be tried again."""

    def shown():
        found = fleet.status(name).get("Reconciling", {})
        return found.get("reason") == reason and words in found["message"]

    eventually(shown)
    assert fleet.status(name)["Ready"]["status"] == "False"


@contextlib.contextmanager
def full_disk(server):
    """Its own limit on a file's size fails each write of rank65 halfway, as a full disk does."""

    def limit(size):
        parent = psutil.Process(server.popen.pid)
        parent.rlimit(resource.RLIMIT_FSIZE, (size, hard))  # first, since new workers inherit it
        for child in parent.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.rlimit(resource.RLIMIT_FSIZE, (size, hard))

    usual, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    server.log.write_text("")  # so that it has room for any traceback
    limit(300_000)
    try:
        yield
    finally:
        limit(usual)


@pytest.mark.parametrize("source", ["there", "gone"])
def test_a_wiped_store_refills_from_the_pods_and_then_from_the_source(
    fleet, adapters, oracles, source
):
    folder = shutil.copytree(adapters["regex"], fleet.volume / source)
    fleet.apply("sql", f"./{source}")
    fleet.apply("other", "./plain")
    digest, store = fleet.status("sql")["digest"], store_of(fleet)
    with fleet.keeps_serving(other=oracles["plain"]):
        with fleet.keeps_serving(sql=oracles["regex"]):
            if source == "gone":
                shutil.rmtree(folder)
            fleet.lose_store()
            unpin(fleet.pods[0], digest)
            eventually(lambda: digest in fleet.pods[0].pins() and store.holds(digest))
            eventually(lambda: fleet.state("sql") == ("Serving", "True", 2))

        # Every copy goes at once. The operator is stopped for that, or it would save the last.
        fleet.operator.kill()
        shutil.rmtree(store.folder)
        for pod in fleet.pods:
            unpin(pod, digest)
        fleet.operator.start()
        if source == "gone":
            eventually(lambda: fleet.state("sql") == ("SourceNotFound", "False", 0))
            assert fleet.router.models() == {"base", "other"}
            shutil.copytree(adapters["regex"], folder)
            fleet.apply("sql", "./gone", replicas="100%")  # Stalled waits for a change
        eventually(lambda: store.holds(digest) and fleet.state("sql") == ("Serving", "True", 2))
        assert answers_as(fleet.client, "sql", oracles["regex"])


def test_a_corrupt_artifact_in_the_store_reaches_no_pod_and_is_replaced(fleet, oracles):
    fleet.apply("sql", "./plain", replicas=1)
    digest, store = fleet.status("sql")["digest"], store_of(fleet)
    with fleet.keeps_serving(sql=oracles["plain"]):
        # The only copy on a pod has rotted as well, so only the source can help.
        rot(store, digest)
        rot(disk_of(fleet, holder_of(fleet, digest), digest), digest)
        fleet.apply("sql", "./plain", replicas=2)
        eventually(lambda: fleet.state("sql") == ("Serving", "True", 2))
    assert store.holds(digest)
    for pod in fleet.pods:
        eventually(lambda pod=pod: "sql" in pod.models())
        assert answers_as(pod.client, "sql", oracles["plain"])


def test_the_only_pinned_copy_rots_and_is_replaced_with_no_wrong_or_failed_answer(fleet, oracles):
    fleet.apply("sql", "./rslora", replicas=1)
    fleet.apply("large", "./rank65")
    digest = fleet.status("sql")["digest"]
    since = fleet.status("sql")["Ready"]["lastTransitionTime"]
    pod = holder_of(fleet, digest)
    with fleet.keeps_serving(large=oracles["rank65"]):
        eventually(lambda: "large" in pod.models())
        assert answers_as(pod.client, "large", oracles["rank65"])  # so sql is on its disk alone
        rot(disk_of(fleet, pod, digest), digest)
        assert answers_as(fleet.client, "sql", oracles["rslora"])
    eventually(lambda: fleet.state("sql") == ("Serving", "True", 1))
    assert disk_of(fleet, holder_of(fleet, digest), digest).holds(digest)
    assert fleet.status("sql")["Ready"]["lastTransitionTime"] == since


def test_an_update_that_is_garbled_on_its_way_to_the_operator_or_the_pods_waits(
    fleet, adapters, oracles
):
    def garbled(request):
        if request.method == "GET" and request.path.endswith(models.WEIGHTS):
            status, headers, data = fleet.hub.serve(request)
            return status, headers, data[:-1] + bytes([data[-1] ^ 1])
        return None

    fleet.apply("sql", "./plain")
    old = fleet.status("sql")["digest"]
    fleet.hub.publish("acme/next", adapters["rslora"])
    with Garbler(fleet.operator) as way:
        fleet.operator.restart("--advertise-url", way.url)
        try:
            with fleet.keeps_serving(sql=oracles["plain"]):
                fleet.hub.intercept = garbled
                fleet.apply("sql", "hf://acme/next", wait=None)
                wait_for_refusal(fleet, "sql", "SourceUnavailable", "arrived damaged")
                fleet.hub.intercept = lambda request: None
                wait_for_refusal(fleet, "sql", "DigestMismatch", "the bytes given")
                assert fleet.state("sql")[1:] == ("True", 2)
                assert all(list(pod.pins()) == [old] for pod in fleet.pods)
            way.garbles = False
            eventually(lambda: fleet.state("sql") == ("Serving", "True", 2), seconds=120)
            assert answers_as(fleet.client, "sql", oracles["rslora"])
        finally:
            fleet.operator.restart()


@pytest.mark.parametrize(
    ("whose", "uri"),
    [("operator", "hf://acme/large"), ("operator", "./rank65"), ("pod", "./rank65")],
    ids=["download", "store", "pod"],
)
def test_a_full_disk_holds_back_an_update_says_so_and_leaves_no_scraps(
    fleet, adapters, oracles, whose, uri
):
    fleet.hub.publish("acme/large", adapters["rank65"])
    fleet.apply("sql", "./plain")
    server = fleet.operator if whose == "operator" else fleet.pods[1]
    with full_disk(server), fleet.keeps_serving(sql=oracles["plain"]):
        fleet.apply("sql", uri, wait=None)
        wait_for_refusal(fleet, "sql", "LoadFailed", "File too large")
        assert fleet.state("sql")[1:] == ("True", 2)
    eventually(lambda: fleet.state("sql") == ("Serving", "True", 2), seconds=120)
    assert answers_as(fleet.client, "sql", oracles["rank65"])
    folders = [store_of(fleet).folder, *fleet.folder.glob("tmp/*/lorafleet-*")]
    assert all(path.name.startswith(("sha256-", OWNERS)) for f in folders for path in f.iterdir())


def test_a_pod_that_hangs_loses_its_requests_to_a_peer_and_is_taken_back(fleet, oracles):
    fleet.apply("both", "./plain")
    fleet.apply("single", "./rank1", replicas=1)
    single = fleet.status("single")["digest"]
    since = fleet.status("single")["Ready"]["lastTransitionTime"]
    frozen = holder_of(fleet, single)
    with fleet.keeps_serving(both=oracles["plain"], single=oracles["rank1"]):
        os.killpg(frozen.popen.pid, signal.SIGSTOP)  # and its Pod stays Ready
        try:
            fleet.apply("new", "./rslora", wait=None)
            assert answers_as(fleet.client, "single", oracles["rank1"])
            for name in ("both", "single", "new"):
                eventually(lambda name=name: fleet.state(name) == ("Serving", "True", 1))
            assert answers_as(fleet.client, "new", oracles["rslora"])
        finally:
            os.killpg(frozen.popen.pid, signal.SIGCONT)
        for name in ("both", "new"):
            eventually(lambda name=name: fleet.state(name) == ("Serving", "True", 2))
        eventually(lambda: sum(single in pod.pins() for pod in fleet.pods) == 1)
    assert fleet.status("single")["Ready"]["lastTransitionTime"] == since


def test_a_pod_of_another_pool_on_a_dead_pods_address_is_not_taken_for_it(fleet, kubectl, oracles):
    other = models.make_base(fleet.folder / "other", seed=1, num_hidden_layers=1)
    adapter = models.make_adapter(other, fleet.volume / "theirs")
    fleet.apply("sql", "./plain")
    old = fleet.pods[0]  # the oldest, whose base is the pool's
    serve = ["serve", other, "--served-model-name", "other", "--threads", "1"]
    serve += ["--admin-token-file", fleet.folder / "token"]
    options = {"port": old.port, "env": {"POD_NAME": "heir"}}
    with fleet.keeps_serving(sql=oracles["plain"], base=oracles[None]):
        old.kill()  # and its Pod stays Ready, as when its node is lost
        try:
            with Server(serve, fleet.folder / "heir.log", old.host, **options) as heir:
                # As from a router that has yet to notice.
                meant = {"X-Lorafleet-Digest": "base", "X-Lorafleet-Pod": "pod-0"}
                request = {"json": {"model": "base", "prompt": "hi"}, "headers": meant}
                heir.wait_ready()
                assert old.http.post("/v1/completions", **request).status_code == 421
                kubectl.add_pod("heir", {POOL: "other"}, heir)
                fleet.apply("theirs", "./theirs", pool="other")
                assert answers_as(fleet.client, "theirs", models.oracle(other, adapter))
                assert fleet.state("sql") == ("Serving", "True", 1)
                kubectl("delete", "lora", "theirs")
        finally:
            kubectl("delete", "pod", "heir", "--ignore-not-found")
            old.start()
        eventually(lambda: fleet.state("sql") == ("Serving", "True", 2), seconds=120)


def test_a_new_pod_of_the_same_pool_on_an_old_pods_address_counts_once(fleet, kubectl, oracles):
    fleet.apply("sql", "./plain", replicas="100%")
    pod = fleet.pods[1]
    with fleet.keeps_serving(sql=oracles["plain"]):
        pod.restart(POD_NAME="pod-2").wait_ready()
        kubectl.add_pod("pod-2", {POOL: "default"}, pod)
        eventually(lambda: "sql" in pod.models())
        fleet.apply("new", "./rank1", replicas="100%")
        assert fleet.status("new")["readyReplicas"] == 2  # though three Pods say Ready
        kubectl("delete", "pod", "pod-1")
        eventually(lambda: pod.models() == {"base", "sql", "new"})
        assert answers_as(pod.client, "sql", oracles["plain"])
    assert len(list(fleet.folder.glob("tmp/pod-1/lorafleet-pod-*"))) == 1  # none of the killed one
