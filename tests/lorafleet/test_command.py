import asyncio
import runpy
import subprocess
import sys
import tomllib
from unittest import mock

import pytest
from typer.testing import CliRunner

from lorafleet import cli
from lorafleet.commands import up
from lorafleet.status import tables
from lorafleet_fleet.admin.overview import AdapterView, InvalidManifest, Overview
from lorafleet_fleet.resource import Status
from support.control_plane import ROOT


@pytest.mark.slow
def test_help_the_router_and_the_operator_import_no_torch():
    modules = (
        "lorafleet.cli, lorafleet.adapter_tools.check, lorafleet.local.app, lorafleet_router.app"
    )
    modules += ", lorafleet_operator.kube.main"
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


def test_the_version_is_the_projects():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert CliRunner().invoke(cli.app, ["--version"]).output == f"lorafleet {version}\n"


@pytest.mark.parametrize(
    ("line", "name", "passed"),
    [
        ("--max-model-len 2k . --replicas 2", "m", "--max-model-len 2k"),
        ("--api-key k . -tp=2 --enforce_eager", "m", "--tensor-parallel-size=2 --enforce-eager"),
        (". --enable-lora --max-loras 4 -- --threads 1", "m", "--threads 1"),
        (". --served-model-name a b", "a", "--served-model-name a --served-model-name b"),
    ],
)
def test_up_passes_the_options_of_serve_to_its_pods(line, name, passed):
    with (
        mock.patch("lorafleet.local.app.up") as local,
        mock.patch.object(up, "run", lambda start, _: asyncio.run(start())),
    ):
        assert CliRunner().invoke(cli.app, ["up", "--model", "m", *line.split()]).exit_code == 0
    assert local.call_args.args[1:3] == (name, ["m", "--dtype", "auto", *passed.split()])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--max-model-len many", "not a number"),
        ("--max-model-length 1", "No such option"),
        ("--threads", "requires an argument"),
        ("--lora-modules a=b", "write a manifest"),
    ],
)
def test_up_refuses_an_option_that_a_pod_would_before_it_starts_one(line, words):
    result = CliRunner().invoke(cli.app, ["up", ".", *line.split()])
    assert result.exit_code == 2 and words in result.output


def test_status_shows_warnings_and_invalid_manifests():
    status = Status(warnings=["it changes [b]nothing"])
    view = AdapterView(name="a", served_name="a", pool="p", up_to_date=True, status=status)
    invalid = [InvalidManifest(file="b.yaml", message="b.yaml: line 2")]
    overview = Overview(adapters=[view], pods=[], invalid_manifests=invalid)
    lines = list(map(str, tables.render(overview)))
    assert {"a: warning: it changes [b]nothing", "InvalidManifest: b.yaml: line 2"} <= set(lines)
