"""The chart on a real control plane. Its pods run from the Dockerfile's own install."""

import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from huggingface_hub.constants import HF_HOME

from lorafleet.cli import DEFAULT_MODEL
from support import image
from support.control_plane import CHART, ROOT, TOOLS, control_plane, manifest
from support.node import Node
from support.processes import Process, eventually, traffic

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

NAMESPACE = "ml"
CONTROLLERS = "deployment,replicaset,serviceaccount,garbagecollector"
# The one change from the defaults saves a download.
VALUES = {"poolDefaults": {"modelCache": {"persistentVolumeClaim": {"claimName": "hub"}}}}


@pytest.fixture(scope="module")
def cluster(base, adapters, tmp_path_factory):
    built, folder = image.build(tmp_path_factory.mktemp("image")), tmp_path_factory.mktemp("chart")
    claims = {"hub": Path(HF_HOME), "tiny": base, "adapters": adapters["plain"].parent}
    with control_plane(folder, with_crd=False) as admin:
        admin("create", "namespace", NAMESPACE)
        admin("label", "namespace", NAMESPACE, "pod-security.kubernetes.io/enforce=restricted")
        manager = [TOOLS / "kube-controller-manager", f"--kubeconfig={admin.config}"]
        manager += [f"--controllers={CONTROLLERS}", "--leader-elect=false", "--secure-port=0"]

        def helm(*arguments, values=None):
            command = [TOOLS / "helm", *arguments, "--kubeconfig", admin.config, "-n", NAMESPACE]
            command += ["--values=-"] if values else []
            done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
            node.check()
            assert done.returncode == 0 and "arning" not in done.stderr, done.stdout + done.stderr
            return done.stdout

        with (
            Process(manager, folder / "manager.log"),
            Node(admin, NAMESPACE, folder, built, claims) as node,
        ):
            yield SimpleNamespace(helm=helm, node=node, kubectl=admin.within(NAMESPACE))


def test_install_serve_upgrade_and_uninstall(cluster):
    helm, kubectl, node = cluster.helm, cluster.kubectl, cluster.node
    waiting = ["--wait=legacy", "--timeout=240s"]

    def call(path, body=None):
        url = node.endpoints("lorafleet")[1][0] + path
        return httpx.request(
            "POST" if body else "GET", url, json=body, timeout=60
        ).raise_for_status()

    def sql_answers():
        body = {"model": "sql", "messages": [{"role": "user", "content": "List all users."}]}
        reply = call("/v1/chat/completions", body | {"temperature": 0}).json()
        return reply["choices"][0]["message"]["content"] == "SELECT * FROM users;"

    assert "port-forward service/lorafleet" in helm(
        "install", "lorafleet", CHART, *waiting, values=VALUES
    )
    kubectl("apply", "-f", ROOT / "examples")
    kubectl("wait", "--for=condition=Ready", "lora", "--all", "--timeout=60s")
    assert sql_answers() and len(node.endpoints("lorafleet")[1]) == 2
    assert "Succeeded" in helm("test", "lorafleet")
    token, before = kubectl.get("secret", "lorafleet-admin")["data"], set(node.pods)

    # Every pod is replaced, and a second pool and a volume of adapters come.
    rolled = {"podAnnotations": {"rolled": "once"}}
    volumes = {"nfs": {"persistentVolumeClaim": {"claimName": "adapters"}}}
    tiny = {"model": "/models", "servedModelName": "tiny", "dtype": "float32"}
    tiny["modelCache"] = {"persistentVolumeClaim": {"claimName": "tiny"}}
    values = {"poolDefaults": VALUES["poolDefaults"] | rolled, "router": rolled}
    values |= {"operator": {"volumes": volumes}, "pools": {"small": tiny}}
    kubectl("delete", "pod", "lorafleet-test")
    with traffic(sql_answers, threads=1, pause=0.5):
        helm("upgrade", "lorafleet", CHART, *waiting, values=values)
        eventually(lambda: node.check() or not before & set(node.pods), seconds=120)
    kubectl("apply", "-f", "-", body=manifest("mine", "./volumes/nfs/plain", pool="small"))
    kubectl("wait", "--for=condition=Ready", "lora", "--all", "--timeout=60s")
    names = {card["id"] for card in call("/v1/models").json()["data"]}
    assert names == {DEFAULT_MODEL, "tiny", "sql", "extract", "pirate", "mine"}
    assert kubectl.get("secret", "lorafleet-admin")["data"] == token

    helm("uninstall", "lorafleet")
    eventually(lambda: node.check() or not node.pods)
    left = kubectl("get", "all,pvc,lora,role,secret,pdb", "--output=name").split()
    assert sorted(name.partition("/")[2] for name in left) == [
        *("extract", "lorafleet-store", "mine", "pirate", "sql")
    ]
    assert len(list(node.claims["lorafleet-store"].iterdir())) == 4
