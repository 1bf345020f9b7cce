"""A real OCI registry with the real `oras`, and artifacts laid out by hand on a `Site`."""

import contextlib
import hashlib
import json
import subprocess

import httpx

from support.control_plane import TOOLS
from support.processes import Process, free_port


@contextlib.contextmanager
def registry(folder):
    """Gives its host and port."""
    host = f"127.0.0.1:{free_port()}"

    def answers():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://{host}/v2/", trust_env=False).is_success

    command = [TOOLS / "crane", "registry", "serve", "--address", host]
    with Process(command, folder / "registry.log") as process:
        process.wait_until(answers)
        yield host


def oras_push(reference, folder, *names):
    """Returns the manifest's digest."""
    command = [TOOLS / "oras", "push", "--plain-http", "--format=json", reference, *names]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["digest"]


def add(site, kind, data, **fields):
    digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
    site.files[f"/v2/acme/sql/{kind}/{digest}"] = data
    return {"digest": digest, "size": len(data)} | fields


def titled(site, name, data):
    return add(site, "blobs", data, annotations={"org.opencontainers.image.title": name})


def push(site, manifest):
    site.files["/v2/acme/sql/manifests/v1"] = json.dumps(manifest).encode()
    return f"oci://{site.host}/acme/sql:v1"


def push_files(site, files):
    return push(site, {"layers": [titled(site, name, data) for name, data in files.items()]})
