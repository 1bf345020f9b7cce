"""Installs the build of torch that suits this machine, into the environment that runs this.

pip's default on Linux is a CUDA build of several GB, for the newest drivers only.
"""

import importlib.util
import platform
import subprocess
import sys

TORCH = "torch==2.13.0"  # pyproject.toml pins the Triton that it brings, for the tests
PIP = [sys.executable, "-m", "pip", "install", "--quiet"]


def choose_build(gpus):
    """From nvidia-smi's lines of "driver version, compute capability"."""
    if not gpus:
        return "cpu"
    driver = int(gpus[0].split(".")[0])
    capabilities = [float(line.split(",")[1]) for line in gpus]
    if driver >= 580 and min(capabilities) >= 7.5:
        return "cu130"
    needed = 580 if max(capabilities) >= 10 else 525
    if driver < needed:
        sys.exit(
            f"This GPU needs NVIDIA driver {needed} or newer, not {driver}. Or: TORCH_BUILD=cpu"
        )
    return "cu126"  # the last with kernels for a V100, and the one for drivers before 580


def list_gpus():
    query = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, stderr=subprocess.DEVNULL).splitlines()
    except (OSError, subprocess.CalledProcessError):
        return []


def install(build):
    print(f"Installing {TORCH} ({build})", flush=True)
    if platform.system() != "Linux":
        subprocess.run([*PIP, TORCH], check=True)
    # pip's own sources may have that build, as a company's mirror does. If not, uv knows where.
    elif subprocess.run([*PIP, f"{TORCH}+{build}"], capture_output=True).returncode:
        subprocess.run([*PIP, "uv"], check=True)
        uv = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable]
        subprocess.run([*uv, "--torch-backend", build, TORCH], check=True)


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("lorafleet needs Python 3.11 or newer. Remove .venv, and set PYTHON=python3.11")
    if sys.argv[1:] or not importlib.util.find_spec("torch"):
        install(sys.argv[1] if sys.argv[1:] else choose_build(list_gpus()))
