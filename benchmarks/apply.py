"""The time from `kubectl apply` to a new adapter's first token, on a real API server."""

import contextlib
import io
import statistics
import sys
import tempfile
import time
from pathlib import Path

import workload
from transformers import AutoConfig

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.control_plane import control_plane, manifest
from support.processes import SCRIPT, Server, eventually

TRIALS = 15


def seconds_to_first_token(kubectl, router, name):
    request = {"model": name, "prompt": "Hello", "max_tokens": 1}
    start = time.perf_counter()
    kubectl("apply", "-f", "-", body=manifest(name, f"./{name}"))
    applied = time.perf_counter()
    eventually(lambda: router.http.post("/v1/completions", json=request).is_success)
    return time.perf_counter() - start, applied - start


@contextlib.contextmanager
def quiet_unless_it_fails():
    """The control plane prints its logs as it stops."""
    try:
        with contextlib.redirect_stdout(logs := io.StringIO()):
            yield
    except Exception:
        print(logs.getvalue())
        raise


def main():
    with quiet_unless_it_fails(), contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ranks = dict.fromkeys(workload.NAMES[: TRIALS + 1], workload.RANK)
        config = AutoConfig.from_pretrained(workload.MODEL)
        names = workload.write_adapters(folder / "adapters", config, ranks)
        kubectl = stack.enter_context(control_plane(folder))

        def start(*arguments):
            log, env = folder / f"{arguments[0]}.log", {"KUBECONFIG": str(kubectl.config)}
            server = Server(arguments, log, env=env, program=SCRIPT)
            stack.callback(server.kill)
            return server.wait_ready("/health")

        kubectl.add_pod("pod", {"lorafleet.dev/pool": "default"}, start("serve", workload.MODEL))
        router = start("router").wait_ready()
        kubectl.add_pod("router", {"lorafleet.dev/router": "true"}, router)
        start("operator", "--local-root", folder / "adapters")
        # The first is a warm-up, which also waits for the operator's watch.
        _, *trials = (seconds_to_first_token(kubectl, router, name) for name in names)
        totals, commands = zip(*trials, strict=True)
        size = (folder / "adapters" / names[0] / "adapter_model.safetensors").stat().st_size
        report = (
            f"{size / 1e6:.1f} MB, {TRIALS} adapters: median "
            f"{statistics.median(totals):.2f} s, from {min(totals):.2f} to {max(totals):.2f}. "
            f"kubectl itself takes {statistics.median(commands):.2f} s of it."
        )
    print(report)


if __name__ == "__main__":
    main()
