"""The Dockerfile's `cpu` target without a container: its own steps, run in a clean environment."""

import fnmatch
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from support.control_plane import ROOT, TOOLS

VENV = "/opt/lorafleet"
# The Makefile and three tests build the same kernels, at a minute each, and share this cache.
CACHING_COMPILER = {
    "CC": f"{TOOLS / 'ccache'} cc",
    "CXX": f"{TOOLS / 'ccache'} c++",
    "CCACHE_DIR": str(TOOLS.parent / "compiled"),
    "CCACHE_NOHASHDIR": "1",
}
# How this machine reaches the Hub, which a cluster's network would give.
_NETWORK = re.compile(r"HF_ENDPOINT|HF_HUB_\w+|\w+_PROXY|SSL_CERT_\w+|\w+_CA_BUNDLE", re.IGNORECASE)


@dataclass
class Image:
    root: Path  # all but the virtual environment
    env: dict
    entrypoint: list
    host_env: dict  # whose paths are this machine's


def source_files():
    """The working tree's files, with nothing that was built."""
    command = ["git", "ls-files", "-co", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    return [name for name in names if (ROOT / name).exists()]


def copy_files(names, folder):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


def _stages():
    stages = {}
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        instruction, _, rest = line.partition(" ")
        if instruction == "FROM":
            steps = stages[rest.split()[-1]] = []
        elif instruction.isupper():
            steps.append((instruction, rest))
    return stages


def build(folder):
    ignored, stages, venv = (ROOT / ".dockerignore").read_text().split(), _stages(), folder / "venv"
    sent = [
        n for n in source_files() if not any(fnmatch.fnmatch(n.split("/")[0], p) for p in ignored)
    ]
    context, work = copy_files(sent, folder / "context"), folder / "work"
    image = Image(
        folder / "root", {}, [], {k: v for k, v in os.environ.items() if _NETWORK.fullmatch(k)}
    )
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # for its `python`
    for instruction, rest in [*stages["build-cpu"], *stages["runtime"]]:
        words = rest.replace(VENV, str(venv))
        if instruction == "RUN":
            options = {
                "cwd": work,
                "env": os.environ | CACHING_COMPILER | {"PATH": path},
                "capture_output": True,
            }
            done = subprocess.run(["sh", "-c", words], text=True, **options)
            assert done.returncode == 0, done.stdout + done.stderr
        elif instruction == "COPY":
            source, target = rest.split()
            target = image.root / target[1:] if target.startswith("/") else work / target
            target.mkdir(parents=True, exist_ok=True)
            if (context / source).is_dir():
                shutil.copytree(context / source, target, dirs_exist_ok=True)
            else:
                shutil.copy(context / source, target)
        elif instruction == "ENV":
            image.env |= dict(pair.split("=") for pair in rest.split())
        elif instruction == "ENTRYPOINT":
            image.entrypoint = json.loads(rest)
    image.host_env["PATH"] = (
        image.env.pop("PATH").replace(VENV, str(venv)).replace("$PATH", os.defpath)
    )
    shutil.rmtree(work)
    return image
