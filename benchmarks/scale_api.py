"""The API server for the scale run, where a kubectl for each object would be the whole cost."""

import asyncio
import contextlib
import json
import ssl
import time
from collections import Counter

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

ADAPTERS = "/apis/lorafleet.dev/v1alpha1/namespaces/default/loraadapters"
PODS = "/api/v1/namespaces/default/pods"


def samples(text, name):
    lines = "\n".join(line for line in text.splitlines() if line.startswith(name)) + "\n"
    return [sample for family in text_string_to_metric_families(lines) for sample in family.samples]


class Api:
    def __init__(self, session):
        self.ready = {}  # by name: the generation that is Ready, its digest, and since when
        self.seen = Counter()  # by name, the statuses that were written
        self._session = session

    async def send(self, method, path, body):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Content-Type": kind}
        async with self._session.request(method, path, json=body, headers=headers) as reply:
            assert reply.ok, await reply.text()
            return await reply.json()

    async def add_pod(self, name, labels, url):
        ports = [{"name": "http", "containerPort": int(url.rpartition(":")[2])}]
        spec = {"nodeName": name, "containers": [{"name": "main", "image": "no", "ports": ports}]}
        await self.send("POST", PODS, {"metadata": {"name": name, "labels": labels}, "spec": spec})
        status = {"podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]}
        await self.send("PATCH", f"{PODS}/{name}/status", {"status": status})

    async def seconds_to_ready(self, method, path, body):
        begun = time.monotonic()
        metadata = (await self.send(method, ADAPTERS + path, body))["metadata"]
        while self.ready.get(metadata["name"], [0])[0] != metadata["generation"]:
            await asyncio.sleep(0.01)
        return self.ready[metadata["name"]][2] - begun

    async def writes(self):
        """How many the API server has taken, by resource."""
        async with self._session.get("/metrics") as reply:
            found = samples(await reply.text(), "apiserver_request_total")
        counts = Counter()
        for labels, value in ((sample.labels, sample.value) for sample in found):
            if labels["verb"] in ("POST", "PUT", "PATCH", "APPLY", "DELETE"):
                counts["/".join(filter(None, [labels["resource"], labels["subresource"]]))] += value
        return counts

    async def watch(self, version):
        while True:
            query = {"watch": "true", "resourceVersion": version}
            async with self._session.get(ADAPTERS, params=query) as reply:
                if reply.status == 429:  # its cache for a new kind is not ready
                    await asyncio.sleep(0.5)
                    continue
                async for line in reply.content:
                    event = json.loads(line)
                    assert event["type"] != "ERROR", event
                    version = (metadata := event["object"]["metadata"])["resourceVersion"]
                    self._note(metadata["name"], event["object"].get("status", {}))

    def _note(self, name, status):
        self.seen[name] += "conditions" in status
        conditions = {c["type"]: c["status"] for c in status.get("conditions", [])}
        if conditions.get("Ready") != "True":
            self.ready.pop(name, None)
        elif self.ready.get(name, [0])[0] != status["observedGeneration"]:
            self.ready[name] = status["observedGeneration"], status["digest"], time.monotonic()


@contextlib.asynccontextmanager
async def connect(kubectl):
    config = json.loads(kubectl.config.read_text())
    cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
    trust = ssl.create_default_context(cafile=cluster["certificate-authority"])
    async with (
        aiohttp.ClientSession(
            cluster["server"],
            connector=aiohttp.TCPConnector(ssl=trust),
            headers={"Authorization": f"Bearer {user['token']}"},
            timeout=aiohttp.ClientTimeout(total=None),
        ) as session,
        asyncio.TaskGroup() as tasks,
    ):
        api = Api(session)
        version = (await api.send("GET", ADAPTERS, None))["metadata"]["resourceVersion"]
        watching = tasks.create_task(api.watch(version))
        yield api
        watching.cancel()
