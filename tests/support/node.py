"""Stands in for a node: runs each Pod's own command as a local process, and reports on it.

A Pod's loopback address stands for its network, a folder for its root, and a kubeconfig with a
token of its service account for the mounted one.
"""

import base64
import contextlib
import itertools
import random
import re
import shutil
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import kubernetes
from kubernetes.client import ApiException

from support.processes import Process


class Node:
    def __init__(self, kubectl, namespace, folder, image, claims):
        """`claims` has the folders of the volume claims that hold something already."""
        self.kubectl, self.namespace, self.folder = kubectl, namespace, folder
        self.image, self.claims = image, claims
        self.client = kubernetes.config.new_client_from_config(str(kubectl.config))
        self.api = kubernetes.client.CoreV1Api(self.client)
        self.pods = {}  # the latest of each, by uid
        self.forks = False  # whether to fork each container's command, which saves its imports
        self.http = httpx.Client(timeout=60, verify=False, headers={"Connection": "close"})
        self.stopping = threading.Event()
        self._threads, self._runs = ThreadPoolExecutor(40), {}
        network = f"127.{random.SystemRandom().randint(1, 254)}.0"
        self._addresses = (f"{network}.{number}" for number in itertools.count(1))

    def __enter__(self):
        self._runs[None] = self._threads.submit(self._watch)
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self._threads.shutdown()
        self.check()

    def check(self):
        """Raises if a container has failed."""
        for run in list(self._runs.values()):
            if run.done():
                run.result()

    def endpoints(self, service):
        """The URLs that a Service leads to now, by its port."""
        spec = self.api.read_namespaced_service(service, self.namespace).spec
        (port,) = spec.ports
        return port.port, [
            f"http://{pod['status']['podIP']}:{_port(pod, port.target_port)}"
            for pod in self.pods.values()
            if spec.selector.items() <= pod["metadata"]["labels"].items()
            and "deletionTimestamp" not in pod["metadata"]
            and any(c["type"] == "Ready" and c["status"] == "True" for c in _conditions(pod))
        ]

    def _watch(self):
        while not self.stopping.wait(0.4):
            listing = self.api.list_namespaced_pod(self.namespace, _preload_content=False).json()
            self.pods = {pod["metadata"]["uid"]: pod for pod in listing["items"]}
            for uid in self.pods.keys() - self._runs.keys():
                self._bind_claims()
                pod = _Pod(self, self.pods[uid], next(self._addresses))
                self._runs[uid] = self._threads.submit(pod.run)

    def _bind_claims(self):
        """When a Pod arrives, as a storage class that waits for its first consumer does."""
        for claim in self.api.list_namespaced_persistent_volume_claim(self.namespace).items:
            if claim.status.phase != "Bound":
                self.api.patch_namespaced_persistent_volume_claim_status(
                    claim.metadata.name, self.namespace, {"status": {"phase": "Bound"}}
                )


def _conditions(pod):
    return pod["status"].get("conditions", [])


def _port(pod, name):
    return next(
        p["containerPort"] for p in pod["spec"]["containers"][0]["ports"] if p["name"] == name
    )


class _Pod:
    def __init__(self, node, pod, address):
        self.node, self.pod, self.address = node, pod, address
        self.name, self.spec = pod["metadata"]["name"], pod["spec"]
        (self.container,) = self.spec["containers"]
        self.root = node.folder / f"{self.name}-{address}"
        self._projected = {}  # the volumes that come from Secrets and ConfigMaps, by folder

    def run(self):
        node, where = self.node, (self.name, self.node.namespace)
        binding = {"metadata": {"name": self.name}, "target": {"name": "node"}}
        node.api.create_namespaced_pod_binding(*where, binding, _preload_content=False)
        while self._is_wanted() and not self._secrets_are_there():
            time.sleep(0.2)
        if self._is_wanted():
            self._mount()
            env = self._environment()
            with Process(self._command(env), self.root / "log", env, inherit=False) as process:
                if self.spec["restartPolicy"] == "Never":
                    self._report("Failed" if process.popen.wait(120) else "Succeeded", False)
                    while self._is_wanted():
                        time.sleep(0.2)
                else:
                    self._serve(process)
        with contextlib.suppress(ApiException):
            node.api.delete_namespaced_pod(*where, grace_period_seconds=0)

    def _serve(self, process):
        started = ready = False
        self._report("Running", ready)
        for turn in itertools.count(1):
            if not self._is_wanted():
                break
            if turn % 10 == 0:
                with contextlib.suppress(ApiException):  # an uninstall may delete a Secret first
                    self._project()
            assert process.popen.poll() is None, process.log.read_text()
            started = started or self._passes("startupProbe")
            if started and not ready and (ready := self._passes("readinessProbe")):
                assert self._passes("livenessProbe")
                self._report("Running", ready)
            time.sleep(0.2)
        if not self.node.stopping.is_set():
            deadline = time.monotonic() + self.spec["terminationGracePeriodSeconds"]
            if hook := self.container.get("lifecycle", {}).get("preStop"):
                subprocess.run(hook["exec"]["command"], check=True)
            process.popen.terminate()
            assert process.popen.wait(deadline - time.monotonic()) == 0 or not ready
            assert "Traceback" not in process.log.read_text(), process.log.read_text()

    def _is_wanted(self):
        pod = self.node.pods.get(self.pod["metadata"]["uid"])
        return (
            pod and "deletionTimestamp" not in pod["metadata"] and not self.node.stopping.is_set()
        )

    def _passes(self, probe):
        get = self.container[probe]["httpGet"]
        url = f"http://{self.address}:{_port(self.pod, get['port'])}{get['path']}"
        with contextlib.suppress(httpx.TransportError):
            return self.node.http.get(url).is_success

    def _report(self, phase, ready):
        conditions = [{"type": "Ready", "status": str(bool(ready))}]
        status = {"status": {"phase": phase, "podIP": self.address, "conditions": conditions}}
        self.node.api.patch_namespaced_pod_status(self.name, self.node.namespace, status)

    def _secret(self, name):
        data = self.node.api.read_namespaced_secret(name, self.node.namespace).data or {}
        return {key: base64.b64decode(value) for key, value in data.items()}

    def _secrets_are_there(self):
        wanted = [volume["secret"] for volume in self.spec.get("volumes", []) if "secret" in volume]
        items = [(s, item) for s in wanted if not s.get("optional") for item in s.get("items", [])]
        return all(item["key"] in self._secret(secret["secretName"]) for secret, item in items)

    def _mount(self):
        shutil.copytree(self.node.image.root, self.root)
        volumes = {volume["name"]: volume for volume in self.spec.get("volumes", [])}
        for mount in self.container.get("volumeMounts", []):
            volume, path = volumes[mount["name"]], self.root / mount["mountPath"][1:]
            path.parent.mkdir(parents=True, exist_ok=True)
            if claim := volume.get("persistentVolumeClaim", {}).get("claimName"):
                kept = self.node.claims.setdefault(claim, self.node.folder / claim)
                kept.mkdir(exist_ok=True)
                shutil.copytree(kept, path) if mount.get("readOnly") else path.symlink_to(kept)
                continue
            path.mkdir()
            if "secret" in volume or "configMap" in volume:
                self._projected[path] = volume
        self._project()

    def _project(self):
        """As the kubelet does it: links into `..data`, which is swapped whole."""
        for path, volume in self._projected.items():
            files = self._files(volume)
            if files == {file.name: file.read_bytes() for file in path.glob("..data/*")}:
                continue
            version = Path(tempfile.mkdtemp(prefix="..", dir=path))
            for name, data in files.items():
                (version / name).write_bytes(data)
            (path / "..new").symlink_to(version.name)
            (path / "..new").replace(path / "..data")
            for name in files.keys() ^ {link.name for link in path.glob("[!.]*")}:
                link = path / name
                link.symlink_to(f"..data/{name}") if name in files else link.unlink()

    def _files(self, volume):
        if source := volume.get("secret"):
            data = self._secret(source["secretName"])
        else:
            source = volume["configMap"]
            found = self.node.api.read_namespaced_config_map(source["name"], self.node.namespace)
            data = {key: text.encode() for key, text in (found.data or {}).items()}
        paths = {item["key"]: item["path"] for item in source.get("items", [])}
        return {paths.get(key, key): data[key] for key in data if key in paths or not paths}

    def _environment(self):
        fields = {"status.podIP": self.address, "metadata.name": self.name}
        env = {name: self._local(value) for name, value in self.node.image.env.items()}
        env |= self.node.image.host_env | {"TMPDIR": str(self.root / "tmp")}
        for entry in self.container.get("env", []):
            source = entry.get("valueFrom", {})
            if key := source.get("secretKeyRef"):
                env[entry["name"]] = self._secret(key["name"])[key["key"]].decode()
            else:
                field = source.get("fieldRef", {}).get("fieldPath")
                env[entry["name"]] = fields[field] if field else self._local(entry["value"])
        if self.spec.get("automountServiceAccountToken", True):
            account = self.spec["serviceAccountName"]
            login = self.node.kubectl.within(self.node.namespace).as_service_account(account)
            env["KUBECONFIG"] = str(login.config)
        return env

    def _command(self, env):
        words = []
        for word in [
            *self.container.get("command", self.node.image.entrypoint),
            *self.container["args"],
        ]:
            word = re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], self._local(word))
            if service := re.fullmatch(r"http://([a-z-]+):(\d+)", word):
                port, urls = self.node.endpoints(service[1])
                word = urls[0] if port == int(service[2]) else word
            words.append(word.replace("--host=0.0.0.0", f"--host={self.address}"))
        if self.node.forks and words[0] == "lorafleet":
            words[:1] = self.node.image.venv / "bin" / "python", "-m", "lorafleet"
        return words

    def _local(self, word):
        """A path that exists in the container, or whose folder does."""
        flag, path = re.fullmatch(r"(--[a-z-]+=)?(.*)", word, re.DOTALL).groups("")
        inside = path.startswith("/") and (self.root / path.split("/")[1]).exists()
        return f"{flag}{self.root}{path}" if inside else word
