import runpy
import subprocess
import sys

import pytest

from support.control_plane import ROOT


def test_help_the_router_and_the_operator_import_no_torch():
    modules = "lorafleet.cli, lorafleet.check, lorafleet.local, lorafleet_router.app"
    modules += ", lorafleet_operator.handlers"
    code = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_help_imports_nothing_heavy():
    heavy = "{'fastapi', 'pydantic', 'aiohttp', 'numpy', 'kubernetes', 'huggingface_hub'}"
    code = f"import sys, lorafleet.cli; print(*{heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"


@pytest.mark.parametrize(
    ("gpus", "build"),
    [
        ([], "cpu"),
        (["535.104.05, 7.5"], "cu126"),
        (["580.65.06, 7.0"], "cu126"),
        (["580.65.06, 9.0", "580.65.06, 7.0"], "cu126"),
        (["580.65.06, 9.0"], "cu130"),
        (["470.57, 7.5"], None),
        (["570.86, 12.0"], None),
    ],
)
def test_the_torch_build_suits_the_gpu_and_its_driver(gpus, build):
    choose = runpy.run_path(ROOT / "scripts" / "install_torch.py")["choose_build"]
    if build:
        assert choose(gpus) == build
    else:
        with pytest.raises(SystemExit, match="driver"):
            choose(gpus)
