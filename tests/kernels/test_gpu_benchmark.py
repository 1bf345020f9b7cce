import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
ABSENT = ("fastapi", "pydantic", "llguidance", "ml_dtypes", "lorafleet", "lorafleet_fleet")
BARE = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({ABSENT}))
sys.path.insert(0, {str(SCRIPT.parent)!r})
runpy.run_path({str(SCRIPT)!r}, run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="no Triton")
def test_the_gpu_benchmark_checks_and_measures_with_no_web_library(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", BARE, "--tiny"],
        env=os.environ | {"PYTHONPATH": ""},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok      engine" in done.stdout and "ok      measured_engine" in done.stdout
    assert done.stdout.count("| not judged |") == 3
