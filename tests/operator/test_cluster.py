"""From `kubectl apply` to an answer: a real API server, operator, router and two pods."""

import contextlib
import re
import shutil
import threading
from types import SimpleNamespace

import openai
import pytest

from support import models
from support.control_plane import manifest
from support.hub import Hub
from support.models import answers_as
from support.processes import Server, eventually, traffic

pytestmark = pytest.mark.slow

TOKEN = "secret"
POOL = {"lorafleet.dev/pool": "default"}
# As docs/kubernetes.md lists them.
WATCH = ["--verb=list,watch", "--resource=pods,loraadapters"]
ROLES = {
    "router": [WATCH],
    "operator": [
        WATCH,
        ["--verb=update", "--resource=loraadapters/status"],
        ["--verb=create", "--resource=events"],
    ],
}


@pytest.fixture(scope="module")
def running(kubectl, base, adapters, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    volume = shutil.copytree(adapters["plain"].parent, folder / "volume")
    models.edited(adapters["plain"], volume / "broken", config={"r": 5})
    (folder / "token").write_text(TOKEN)

    with contextlib.ExitStack() as stack:
        hub = stack.enter_context(Hub())

        def start(name, host, *arguments):
            env = {"POD_NAME": name, "HF_ENDPOINT": hub.url}
            for number, rule in enumerate(ROLES.get(name, [])):
                role = f"{name}-{number}"
                kubectl("create", "role", role, *rule)
                binding = [f"--role={role}", f"--serviceaccount=default:{name}"]
                kubectl("create", "rolebinding", role, *binding)
            if name in ROLES:
                kubectl("create", "serviceaccount", name)
                env["KUBECONFIG"] = str(kubectl.as_service_account(name).config)
            command = [*arguments, "--admin-token-file", folder / "token"]
            return stack.enter_context(
                Server(command, folder / f"{name}.log", host, TOKEN, env=env)
            )

        serve = ["serve", base, "--served-model-name", "base", "--threads", "1"]
        pods = [start(f"pod-{n}", f"127.0.0.{n + 2}", *serve) for n in range(2)]
        options = ["--local-root", volume, "--store", folder / "store"]
        operator = start("operator", "127.0.0.1", "operator", *options)
        router = start("router", "127.0.0.1", "router")
        for number, pod in enumerate(pods):
            kubectl.add_pod(f"pod-{number}", POOL, pod.wait_ready())
        kubectl.add_pod("router", {"lorafleet.dev/router": "true"}, router.wait_ready())
        operator.wait_ready("/health")
        yield SimpleNamespace(
            pods=pods, operator=operator, router=router, hub=hub, volume=volume, folder=folder
        )


@pytest.fixture
def fleet(running, kubectl):
    def apply(name, uri, wait="Ready", **spec):
        kubectl("apply", "-f", "-", body=manifest(name, uri, **spec))
        if wait:
            kubectl("wait", f"--for=condition={wait}", f"lora/{name}", "--timeout=60s")

    def status(name):
        found = kubectl.get("lora", name)["status"]
        return found | {c["type"]: c for c in found.get("conditions", [])}

    yield SimpleNamespace(**vars(running), apply=apply, status=status, client=running.router.client)
    kubectl("delete", "lora", "--all")
    eventually(lambda: not any(pod.pins() for pod in running.pods))
    for process in (running.operator, running.router, *running.pods):
        assert "Traceback" not in process.log.read_text()


def test_an_applied_adapter_answers_as_peft_as_soon_as_it_is_ready(fleet, kubectl, oracles):
    fleet.apply("sql", "./patterns")
    assert answers_as(fleet.client, "sql", oracles["patterns"])
    assert answers_as(fleet.client, "base", oracles[None])
    status = fleet.status("sql")
    assert (status["readyReplicas"], status["rank"], status["observedGeneration"]) == (2, 8, 1)
    assert [c["type"] for c in status["conditions"]] == ["Ready", "Available"]
    assert kubectl("get", "lora").split()[7:13] == ["sql", "True", "Serving", "default", "2", "8"]
    assert "finalizers" not in kubectl.get("lora", "sql")["metadata"]

    raw = fleet.client.chat.completions.with_raw_response.create(
        model="sql", messages=[{"role": "user", "content": "hi"}], max_tokens=5, stream=True
    )
    assert raw.headers["X-Lorafleet-Digest"] == status["digest"]
    assert raw.headers["X-Lorafleet-Pod"] in ("pod-0", "pod-1")
    assert list(raw.parse())[-1].choices[0].finish_reason
    eventually(lambda: all(pod.models() == {"base", "sql"} for pod in fleet.pods))


def test_a_deleted_adapter_gives_404_and_its_memory_is_free(fleet, kubectl):
    fleet.apply("sql", "./rank65")
    assert all(pod.engine()["adapter_bytes_used"] > 0 for pod in fleet.pods)
    kubectl("delete", "lora", "sql")
    eventually(lambda: all(pod.engine()["adapter_bytes_used"] == 0 for pod in fleet.pods))
    with pytest.raises(openai.NotFoundError):
        fleet.client.completions.create(model="sql", prompt="hi")
    assert not [*fleet.folder.glob("lorafleet-pod-*/*"), *fleet.folder.glob("store/*")]


def test_a_broken_adapter_shows_its_reason_and_is_never_listed(fleet, kubectl):
    with traffic(lambda: not any("broken" in s.models() for s in (fleet.router, *fleet.pods))):
        fleet.apply("broken", "./broken", wait="Stalled")
    assert kubectl("get", "lora", "broken").split()[7:10] == ["broken", "False", "InvalidAdapter"]
    message = fleet.status("broken")["Ready"]["message"]
    assert "5 in adapter_config.json" in message
    events = ["events", "--field-selector=involvedObject.name=broken"]
    (event,) = eventually(lambda: kubectl.get(*events)["items"])
    assert (event["type"], event["reason"], event["message"]) == (
        "Warning",
        "InvalidAdapter",
        message,
    )
    with pytest.raises(openai.NotFoundError, match="InvalidAdapter"):
        fleet.client.completions.create(model="broken", prompt="hi")


def test_an_adapter_that_only_a_pod_can_fault_is_never_listed_and_can_be_retried(
    fleet, kubectl, adapters, oracles
):
    def huge(tensors):
        return {key: value * 1e30 for key, value in tensors.items()}

    folder = models.edited(adapters["plain"], fleet.volume / "huge", tensors=huge)
    fleet.apply("huge", "./huge", wait="Stalled")
    assert fleet.status("huge")["Ready"]["reason"] == "LoadFailed"
    assert fleet.router.models() == {"base"}
    shutil.copytree(adapters["plain"], folder, dirs_exist_ok=True)
    kubectl("annotate", "lora", "huge", "lorafleet.dev/reconcile=again")
    kubectl("wait", "--for=jsonpath={.status.observedReconcile}=again", "lora/huge")
    kubectl("wait", "--for=condition=Ready", "lora/huge")
    assert answers_as(fleet.client, "huge", oracles["plain"])


def test_changes_drop_no_request_and_a_broken_one_keeps_the_last_good_version(fleet, oracles):
    def one_version_or_the_other():
        request = {"model": "sql", "prompt": [1, 2], "max_tokens": 8, "temperature": 0}
        reply = fleet.router.http.post("/v1/completions", json=request).raise_for_status()
        return reply.headers["X-Lorafleet-Digest"], reply.json()["choices"][0]["text"]

    fleet.apply("sql", "./plain")
    with traffic(one_version_or_the_other) as answers:
        for name, replicas in (("rslora", 2), ("plain", 1), ("rslora", "100%"), ("rslora", 1)):
            fleet.apply("sql", f"./{name}", replicas=replicas)
            assert answers_as(fleet.client, "sql", oracles[name])
        fleet.apply("sql", "./broken", wait="Stalled", replicas=1)
    assert len(set(answers)) == len(dict(answers)) == 2  # each digest gave one text
    assert answers_as(fleet.client, "sql", oracles["rslora"])
    status = fleet.status("sql")
    assert (status["Ready"]["status"], status["Available"]["status"]) == ("False", "True")
    eventually(lambda: [d for pod in fleet.pods for d in pod.pins()] == [status["digest"]])


def digest_that_answers(fleet):
    request = {"model": "sql", "prompt": [1, 2], "max_tokens": 4}
    reply = fleet.router.http.post("/v1/completions", json=request).raise_for_status()
    return reply.headers["X-Lorafleet-Digest"]


def test_a_version_that_fails_its_check_gets_no_traffic(fleet, oracles):
    fleet.apply("sql", "./plain")
    hello, options = [{"role": "user", "content": "hi"}], {"temperature": 0, "max_tokens": 9}
    chat = fleet.client.chat.completions.create(model="sql", messages=hello, **options)
    text = fleet.client.completions.create(model="sql", prompt="hi", **options).choices[0].text
    checks = [
        {"prompt": "hi", "maxTokens": 9, "matches": f"^{re.escape(text)}$"},
        {"messages": hello, "maxTokens": 9, "matches": re.escape(chat.choices[0].message.content)},
    ]
    with traffic(lambda: digest_that_answers(fleet)) as digests:
        fleet.apply("sql", "./plain", checks=checks)
        for uri, wrong, words in (
            ("./rslora", checks, "spec.checks[0] answered"),
            ("./rslora", [{"prompt": "hi", "matches": "("}], "cannot be used"),
            ("./rslora", [{"prompt": "x" * 5000, "matches": "x"}], "context length"),
            ("./plain", [*checks, {"prompt": "hi", "matches": "never"}], "spec.checks[2]"),
        ):
            fleet.apply("sql", uri, wait="Stalled", checks=wrong)
            status = fleet.status("sql")
            assert (status["Ready"]["reason"], status["Available"]["status"]) == (
                "CheckFailed",
                "True",
            )
            assert words in status["Ready"]["message"]
            eventually(lambda: all(len(pod.pins()) == 1 for pod in fleet.pods))
    assert set(digests) == {status["digest"]}
    fleet.apply("sql", "./rslora", checks=[{"prompt": "hi", "matches": "."}])
    assert answers_as(fleet.client, "sql", oracles["rslora"])


def test_a_rollback_outlives_its_overwritten_source_and_suspend_freezes_it(
    fleet, kubectl, adapters, oracles
):
    source = shutil.copytree(adapters["plain"], fleet.volume / "moving")
    fleet.apply("sql", "./moving")
    first = fleet.status("sql")["digest"]
    with traffic(lambda: digest_that_answers(fleet)):
        shutil.copytree(adapters["rank1"], source, dirs_exist_ok=True)
        kubectl("annotate", "lora", "sql", "lorafleet.dev/reconcile=1")
        kubectl("wait", "--for=jsonpath={.status.observedReconcile}=1", "lora/sql")
        kubectl("wait", "--for=condition=Ready", "lora/sql")
        assert answers_as(fleet.client, "sql", oracles["rank1"])
        assert fleet.status("sql")["history"][1]["digest"] == first
        eventually(lambda: not any(first in pod.pins() for pod in fleet.pods))

        fleet.apply("sql", "./moving", digest=f"sha256:{'0' * 64}", wait="Stalled")
        assert fleet.status("sql")["Ready"]["reason"] == "DigestMismatch"
        fleet.apply("sql", "./moving", digest=first)
        assert answers_as(fleet.client, "sql", oracles["plain"])

        fleet.apply("sql", "./rslora", suspend=True, wait="Stalled")
        assert fleet.status("sql")["Ready"]["reason"] == "Suspended"
        fleet.pods[0].http.delete(f"/admin/adapters/{first}").raise_for_status()
        eventually(lambda: first in fleet.pods[0].pins())
        assert answers_as(fleet.client, "sql", oracles["plain"])
        fleet.apply("sql", "./rslora")
        assert answers_as(fleet.client, "sql", oracles["rslora"])


def test_a_move_between_pools_drops_no_request(fleet, kubectl):
    relabel = ["label", "--overwrite", "pod", "pod-1"]
    kubectl(*relabel, "lorafleet.dev/pool=other")
    try:
        fleet.apply("sql", "./plain")
        with traffic(lambda: digest_that_answers(fleet)):
            fleet.apply("sql", "./plain", pool="other")
            eventually(lambda: [len(pod.pins()) for pod in fleet.pods] == [0, 1])
        assert fleet.status("sql")["pool"] == "other"
    finally:
        kubectl(*relabel, "lorafleet.dev/pool=default")


def test_a_killed_pod_gets_its_adapters_back(fleet, oracles):
    fleet.apply("both", "./plain")
    fleet.apply("single", "./rank1", replicas=1)
    both, single = (fleet.status(name)["digest"] for name in ("both", "single"))
    victim = next(pod for pod in fleet.pods if single in pod.pins())
    since = fleet.status("both")["Ready"]["lastTransitionTime"]
    with traffic(lambda: answers_as(fleet.client, "single", oracles["rank1"])):
        victim.kill()
        eventually(lambda: fleet.status("both")["readyReplicas"] == 1)
        assert answers_as(fleet.client, "single", oracles["rank1"])
    victim.start()
    victim.wait_ready().wait_until(lambda: both in victim.pins())
    assert answers_as(victim.client, "both", oracles["plain"])
    eventually(lambda: fleet.status("both")["readyReplicas"] == 2)
    assert fleet.status("both")["Ready"]["lastTransitionTime"] == since


def test_pods_go_and_come(fleet, kubectl, oracles):
    fleet.apply("sql", "./plain")
    kubectl("delete", "pod", "pod-0", "pod-1")
    eventually(lambda: fleet.status("sql")["Ready"]["reason"] == "NoPods")
    assert fleet.status("sql")["Available"]["status"] == "False"
    assert fleet.router.models() == set()
    for number, pod in enumerate(fleet.pods):
        pod.http.delete(f"/admin/adapters/{fleet.status('sql')['digest']}").raise_for_status()
        kubectl.add_pod(f"pod-{number}", POOL, pod)
        eventually(lambda count=number + 1: fleet.status("sql")["readyReplicas"] == count)
    kubectl("wait", "--for=condition=Ready", "lora/sql")
    assert answers_as(fleet.client, "sql", oracles["plain"])


def test_a_source_that_hangs_or_fails_delays_no_other_and_is_tried_again(fleet, adapters, oracles):
    commit = fleet.hub.publish("acme/flaky", adapters["regex"])
    fleet.hub.faults |= {"acme/flaky": (503, ""), "acme/slow": (gate := threading.Event())}
    fleet.apply("slow", "hf://acme/slow", wait="Reconciling")
    fleet.apply("flaky", "hf://acme/flaky", wait=None)
    fleet.apply("sql", "./plain")
    assert fleet.status("slow")["Ready"]["reason"] == "Fetching"
    gate.set()
    eventually(
        lambda: fleet.status("flaky").get("Reconciling", {}).get("reason") == "SourceUnavailable"
    )
    fleet.hub.faults.clear()
    fleet.apply("flaky", "hf://acme/flaky")
    assert fleet.status("flaky")["revision"] == commit
    assert answers_as(fleet.client, "flaky", oracles["regex"])


def test_a_name_passes_to_the_next_object_when_its_owner_goes(fleet, kubectl, oracles):
    fleet.apply("first", "./plain", servedName="acme/sql")
    fleet.apply("second", "./head", servedName="acme/sql", wait="Stalled")
    assert fleet.status("second")["Ready"]["reason"] == "NameConflict"
    assert answers_as(fleet.client, "acme/sql", oracles["plain"])
    kubectl("delete", "lora", "first")
    kubectl("wait", "--for=condition=Ready", "lora/second")
    assert answers_as(fleet.client, "acme/sql", oracles["head"])


def test_serving_outlives_the_operator_which_comes_back_without_its_store(
    fleet, kubectl, adapters, oracles
):
    source = shutil.copytree(adapters["ragged"], fleet.volume / "vanishing")
    fleet.apply("kept", "./vanishing")
    fleet.apply("dropped", "./rank1")
    kept = kubectl.get("lora", "kept")
    fleet.operator.popen.terminate()
    assert fleet.operator.popen.wait(30) == 0
    shutil.rmtree(source)
    shutil.rmtree(fleet.folder / "store")
    kubectl("delete", "lora", "dropped")
    assert answers_as(fleet.client, "kept", oracles["ragged"])

    fleet.operator.start()
    digest = kept["status"]["digest"]
    eventually(lambda: all(list(pod.pins()) == [digest] for pod in fleet.pods))
    assert kubectl.get("lora", "kept") == kept
    eventually(lambda: list(fleet.folder.glob("store/sha256-*")))  # only the pods had it
    for pod in fleet.pods:
        pod.http.delete(f"/admin/adapters/{digest}").raise_for_status()
    assert answers_as(fleet.client, "kept", oracles["ragged"])


def test_the_last_good_version_comes_back_from_its_own_source_after_a_failed_update(fleet, oracles):
    fleet.apply("sql", "./regex", replicas=1)
    fleet.apply("sql", "./typo", wait="Stalled", replicas=1)
    shutil.rmtree(fleet.folder / "store")
    (holder,) = (pod for pod in fleet.pods if pod.pins())
    holder.http.delete(f"/admin/adapters/{fleet.status('sql')['digest']}").raise_for_status()
    assert answers_as(fleet.client, "sql", oracles["regex"])
