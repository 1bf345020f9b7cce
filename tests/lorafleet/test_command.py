import runpy
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from lorafleet import cli
from support.control_plane import ROOT


def test_help_the_router_and_the_operator_import_no_torch():
    modules = "lorafleet.cli, lorafleet.check, lorafleet.local, lorafleet_router.app"
    modules += ", lorafleet_operator.handlers"
    code = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize(("words", "problem"), [(["a"], "NAME=URI"), (["a=x", "a=y"], "repeats")])
def test_lora_modules_must_be_distinct_pairs(words, problem):
    result = CliRunner().invoke(cli.app, ["serve", "model", "--lora-modules", *words])
    assert result.exit_code == 2 and problem in result.output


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
