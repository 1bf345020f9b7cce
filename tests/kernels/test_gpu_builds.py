import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="no Triton")]

# The most shared memory that one block may have, by compute capability.
SHARED_KIB = {70: 96, 75: 64, 80: 163, 89: 99, 90: 227}


@pytest.mark.parametrize("generation", [[70, 75], [80, 89], [90]], ids=str)
def test_every_gpu_from_v100_and_t4_on_has_a_kernel_image_that_fits(generation):
    program = Path(__file__).with_name("compile_for_gpus.py")
    done = subprocess.run(
        [sys.executable, program, *map(str, generation)],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for capability, line in zip(generation, done.stdout.splitlines(), strict=True):
        shared = json.loads(line)
        assert len(shared) >= 10
        assert max(shared.values()) <= SHARED_KIB[capability] * 1024, (capability, shared)
