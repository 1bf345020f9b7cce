"""A real S3 server, SeaweedFS, which checks signatures."""

import contextlib
import json
import secrets
from pathlib import Path

import httpx
from obstore.store import S3Store

from support.control_plane import TOOLS
from support.processes import Process, free_port

BUCKET = "adapters"


class S3:
    def __init__(self, url):
        self.url = url
        self.secret = {
            "AWS_ENDPOINT_URL": url,
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
        }
        config = {name.lower(): value for name, value in self.secret.items()}
        self.client = S3Store(
            BUCKET,
            config=config | {"aws_endpoint_url_s3": url},
            client_options={"allow_http": True},
        )

    def upload(self, folder, prefix):
        """Returns the folder's URI."""
        for path in sorted(folder.rglob("*")):
            if path.is_file():
                self.client.put(f"{prefix}/{path.relative_to(folder).as_posix()}", path)
        return f"s3://{BUCKET}/{prefix}"

    def keys(self, prefix):
        return sorted(entry["path"] for entry in self.client.list(prefix).collect())


@contextlib.contextmanager
def s3_server(folder):
    """For about 15 seconds after it starts, it holds up uploads: start it early, and share it."""
    assert (TOOLS / "weed").exists(), "`make test` fetches the S3 server"
    names = [
        f"{part}.port{api}" for part in ("master", "volume", "filer", "s3") for api in ("", ".grpc")
    ]
    ports = set()
    while len(ports) < len(names):
        ports.add(free_port())
    ports = dict(zip(names, ports, strict=True))
    server = S3(f"http://127.0.0.1:{ports['s3.port']}")
    key = {
        "accessKey": server.secret["AWS_ACCESS_KEY_ID"],
        "secretKey": server.secret["AWS_SECRET_ACCESS_KEY"],
    }
    identity = {"name": "tester", "credentials": [key], "actions": ["Admin"]}
    (folder / "data").mkdir(parents=True)
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [
        *(TOOLS / "weed", "-logtostderr", "server", "-s3", "-dir=data", "-s3.config=s3.json"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none"),
        *("-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256", "-volume.max=32"),
        *("-volume.minFreeSpace=0", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]

    def takes_uploads():
        with contextlib.suppress(httpx.TransportError):
            filer = f"http://127.0.0.1:{ports['filer.port']}"
            made = httpx.post(f"{filer}/buckets/{BUCKET}/", trust_env=False).status_code
            return made in (201, 409) and httpx.get(server.url, trust_env=False).status_code == 403

    try:
        with Process(command, folder / "weed.log", cwd=folder) as weed:
            weed.wait_until(takes_uploads)
            yield server
    finally:
        for name, port in ports.items():  # no option moves these sockets
            Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(
                missing_ok=True
            )
