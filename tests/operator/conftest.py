"""A real API server, operator, router and two pods, in a namespace for each module."""

import contextlib
import json
import shutil
from types import SimpleNamespace

import pytest

from lorafleet_fleet import timescale
from support import models
from support.control_plane import manifest
from support.hub import Hub
from support.models import answers_as
from support.processes import Server, eventually, traffic

TOKEN = "secret"
POOL = {"lorafleet.dev/pool": "default"}
# As docs/how-to/install-without-helm.md lists them.
WATCH = [("list,watch", "", "pods"), ("list,watch", "lorafleet.dev", "loraadapters")]
ROLES = {
    "router": WATCH,
    "operator": [
        *WATCH,
        ("update", "lorafleet.dev", "loraadapters/status"),
        ("create", "", "events"),
        ("get", "", "secrets"),
        ("create", "coordination.k8s.io", "leases"),
        ("get,update", "coordination.k8s.io", "leases", "lorafleet-operator"),
    ],
}


def account_of(name):
    """A service account, its role and their binding."""
    rules = [
        {"verbs": verbs.split(","), "apiGroups": [group], "resources": [kind]}
        | {"resourceNames": only}
        for verbs, group, kind, *only in ROLES[name]
    ]
    rbac = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": name}}
    binding = {"roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name}}
    binding["subjects"] = [{"kind": "ServiceAccount", "name": name}]
    return [
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}},
        rbac | {"kind": "Role", "rules": rules},
        rbac | {"kind": "RoleBinding"} | binding,
    ]


@pytest.fixture(scope="module")
def kubectl(kubectl, request):
    namespace = request.path.stem.replace("_", "-")
    kubectl("create", "namespace", namespace)
    return kubectl.within(namespace)


@pytest.fixture(scope="module")
def operator_options():
    return []


@pytest.fixture(scope="module")
def pod_options():
    return []


@pytest.fixture(scope="module")
def time_scale():
    """What the processes multiply their Lease, watches and other long waits by."""
    return 1


@pytest.fixture(scope="module")
def running(kubectl, operator_options, pod_options, time_scale, base, adapters, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    volume = shutil.copytree(adapters["plain"].parent, folder / "volume")
    models.edited(adapters["plain"], volume / "broken", config={"r": 5})
    (folder / "token").write_text(TOKEN)
    accounts = [each for name in ROLES for each in account_of(name)]
    kubectl("create", "-f", "-", body={"apiVersion": "v1", "kind": "List", "items": accounts})

    with contextlib.ExitStack() as stack:
        hub = stack.enter_context(Hub())

        def start(name, host, *arguments):
            env = {"POD_NAME": name, "HF_ENDPOINT": hub.url, timescale.VARIABLE: str(time_scale)}
            if (account := arguments[0]) in ROLES:
                env["KUBECONFIG"] = str(kubectl.as_service_account(account).config)
            command = [*arguments, "--admin-token-file", folder / "token"]
            (folder / "tmp" / name).mkdir(parents=True)
            env["TMPDIR"] = str(folder / "tmp" / name)
            return stack.enter_context(
                Server(command, folder / f"{name}.log", host, TOKEN, env=env)
            )

        serve = ["serve", base, "--served-model-name", "base", "--threads", "1"]
        serve += ["--handover-seconds", "60", *pod_options]
        pods = [start(f"pod-{n}", f"127.0.0.{n + 2}", *serve) for n in range(2)]
        options = ["--local-root", volume, "--store", folder / "store"]
        operator = start("operator", "127.0.0.1", "operator", *options, *operator_options)
        router = start("router", "127.0.0.1", "router")
        for number, pod in enumerate(pods):
            kubectl.add_pod(f"pod-{number}", POOL, pod.wait_ready())
        kubectl("create", "secret", "generic", "admin", f"--from-literal=token={TOKEN}")
        mounted = [{"name": "admin", "secret": {"secretName": "admin"}}]
        kubectl.add_pod("router", {"lorafleet.dev/router": "true"}, router.wait_ready(), mounted)
        operator.wait_ready("/health")

        def another_operator(name):
            return start(name, "127.0.0.1", "operator", *options, "--store", folder / name)

        yield SimpleNamespace(
            pods=pods,
            operator=operator,
            another_operator=another_operator,
            router=router,
            hub=hub,
            volume=volume,
            folder=folder,
        )


@pytest.fixture
def fleet(running, kubectl, tmp_path):
    objects = f"/apis/lorafleet.dev/v1alpha1/namespaces/{kubectl.namespace}/loraadapters"

    def apply(name, uri, wait="Ready", **spec):
        """As `kubectl apply` and `kubectl wait` do, without the cost of starting them."""
        reply = kubectl.http.patch(
            f"{objects}/{name}",
            params={"fieldManager": "tests", "fieldValidation": "Strict", "force": "true"},
            headers={"Content-Type": "application/apply-patch+yaml"},
            json=manifest(name, uri, **spec),
        )
        assert reply.is_success, reply.text
        if not wait:
            return
        wanted = {"type": wait, "status": "True"}
        wanted["observedGeneration"] = reply.json()["metadata"]["generation"]
        query = {"watch": "1", "fieldSelector": f"metadata.name={name}", "timeoutSeconds": "60"}
        conditions = []
        with kubectl.http.stream("GET", objects, params=query, timeout=90) as events:
            for line in events.iter_lines():
                conditions = json.loads(line)["object"].get("status", {}).get("conditions", [])
                if any(wanted.items() <= condition.items() for condition in conditions):
                    return
        pytest.fail(f"{name} is not {wait}: {conditions}")

    def status(name):
        found = kubectl.http.get(f"{objects}/{name}").raise_for_status().json()["status"]
        return found | {c["type"]: c for c in found.get("conditions", [])}

    def state(name):
        found = {"Ready": {}, "Available": {}, "readyReplicas": 0} | status(name)
        ready, available = found["Ready"].get("reason"), found["Available"].get("status")
        return ready, available, found["readyReplicas"]

    def keeps_serving(**oracles):
        """A block throughout which each of these names must answer as its oracle does."""

        def all_answer():
            return all(answers_as(client, name, oracle) for name, oracle in oracles.items())

        return traffic(all_answer, threads=1, pause=0.3)

    def lose_store():
        """All at once, since the operator may be writing to it."""
        (running.folder / "store").rename(tmp_path / "lost")

    client = running.router.client
    yield SimpleNamespace(
        **vars(running),
        apply=apply,
        status=status,
        state=state,
        keeps_serving=keeps_serving,
        lose_store=lose_store,
        client=client,
    )
    kubectl.http.delete(objects).raise_for_status()
    eventually(lambda: not any(pod.pins() for pod in running.pods))
    for process in (running.operator, running.router, *running.pods):
        assert "Traceback" not in process.log.read_text()
