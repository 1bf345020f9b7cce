"""benchmarks/gpu.py with no GPU, where its engine has the Triton kernels in the interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="no Triton")]

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
ABSENT = ("fastapi", "pydantic", "llguidance", "ml_dtypes", "lorafleet", "lorafleet_fleet")


def run(folder, *arguments):
    """As on a machine with no web library."""
    hiding = f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))"
    (folder / "sitecustomize.py").write_text(hiding)
    command = [sys.executable, SCRIPT, "--tiny", "--out", folder, *arguments]
    env = os.environ | {"PYTHONPATH": str(folder)}
    done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True)
    return done, {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}


def test_stages_check_and_measure_with_no_web_library(tmp_path):
    stages = {"check-engine-bfloat16", "throughput", "arrivals", "peft"}
    done, results = run(tmp_path, *stages)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {name: one["status"] for name, one in results.items()} == dict.fromkeys(stages, "ok")
    assert done.stdout.count("| not judged |") == 4


def test_a_stage_that_runs_out_of_time_is_recorded_and_the_next_still_runs(tmp_path):
    done, results = run(tmp_path, "rows", "churn", "--timeout", "0.01")
    assert done.returncode == 1 and "FAILED: rows, churn" in done.stdout
    assert [one["status"] for one in results.values()] == ["timed out"] * 2


def test_the_engine_is_not_called_fine_while_a_triton_kernel_is_wrong(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    import gpu_checks

    from lorafleet_kernels.triton import pointwise

    gate = pointwise.gate
    monkeypatch.setattr(pointwise, "gate", lambda *arguments: gate(*arguments) * 1.1)
    monkeypatch.setattr(gpu_checks.slow_paths, "reported", tuple)  # of other tests
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    place = SimpleNamespace(device=device, tiny=True, scratch=tmp_path)
    with pytest.raises(AssertionError, match="from PEFT"):
        gpu_checks.engine(place, "float32")
