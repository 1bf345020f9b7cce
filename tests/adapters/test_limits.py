import dataclasses
import gc
import gzip
import io
import json
import os
import subprocess
import sys
import tarfile
import time

import pytest
import torch

from lorafleet_adapters import limits
from lorafleet_adapters.refusal import Refusal
from lorafleet_adapters.sources import archives, files, folder
from lorafleet_adapters.sources.location import trusted_source
from lorafleet_adapters.sources.oci import image
from lorafleet_adapters.sources.scratch import Scratch
from lorafleet_adapters.validation import patterns
from lorafleet_adapters.validation.validate import validate
from lorafleet_adapters.workers.pool import WorkerPool
from support import models
from support.control_plane import ROOT
from support.models import CONFIG, WEIGHTS
from support.sources import ADAPTER, tar, written, zipped


def parse(text):
    return limits.parse(limits.Limits, limits.VARIABLE, text)


def test_limits_are_read_with_units_and_the_rest_stay():
    found = parse(" weightsBytes = 1.5Gi,stallSeconds=0.5,files=7,")
    assert found == limits.Limits(weights_bytes=3 << 29, stall_seconds=0.5, files=7)


@pytest.mark.parametrize("text", ["weightBytes=1", "files=0", "files=-1", "files=1GB", "files"])
def test_a_mistyped_limit_is_named(text):
    with pytest.raises(ValueError, match=text.partition("=")[0]):
        parse(text)


def test_the_chart_and_the_docs_have_every_limit():
    schema = json.loads((ROOT / "charts/lorafleet/values.schema.json").read_text())
    names = schema["properties"]["sources"]["properties"]["limits"]["propertyNames"]["enum"]
    found = parse(",".join(f"{name}=7" for name in names))
    assert set(dataclasses.astuple(found)) == {7}
    page = (ROOT / "docs/reference/adapters.md").read_text()
    assert all(f"`{name}`" in page for name in names)


@pytest.mark.parametrize("name", ["weightsBytes", "textBytes", "headerBytes", "files", "tensors"])
def test_a_lowered_limit_refuses_by_its_name(name, adapters, described, monkeypatch):
    monkeypatch.setenv(limits.VARIABLE, f"{name}=2")
    with pytest.raises(Refusal, match=rf"TooLarge: .* more than 2 \w+ \(the limit {name}\)"):
        folder.get_revision(trusted_source(str(adapters["plain"])))
        validate(adapters["plain"], described)


def test_a_small_pickle_cannot_stand_for_huge_tensors(adapters, described, tmp_path):
    torch.save({"x.lora_A.weight": torch.ones(1).expand(1 << 20, 1 << 20)}, data := io.BytesIO())
    changes = {WEIGHTS: None, "adapter_model.bin": data.getvalue()}
    with pytest.raises(Refusal, match="weightsBytes"):
        validate(models.edited(adapters["plain"], tmp_path / "a", files=changes), described)


def test_usual_patterns_are_not_taken_for_bombs():
    uuid = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    pattern = patterns.compiled(rf"{uuid} (\d{{1,3}}\.){{3}}\d+( \w+)+")
    assert pattern.fullmatch("123e4567-e89b-12d3-a456-426614174000 1.2.3.4 a b")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps a process's memory")
@pytest.mark.slow
def test_what_jobs_leave_in_a_workers_cache_fails_no_later_one(tmp_path, monkeypatch):
    (tmp_path / "hoarder.py").write_text(
        "from lorafleet_adapters.workers.process import serve_jobs\n"
        "cache = []\n"
        "serve_jobs(lambda: cache.append(bytes(40 << 20)) or len(cache), 256 << 20)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    workers = WorkerPool("hoarder")
    kept = [workers.run(60) for _ in range(8)]
    assert kept[:2] == [1, 2] and kept.count(1) > 1


def header(name, size=0):
    entry = tarfile.TarInfo(name)
    entry.size = size
    return entry.tobuf(tarfile.GNU_FORMAT)


def safetensors(index):
    return len(index).to_bytes(8, "little") + index


@pytest.mark.slow
def test_what_is_past_a_default_limit_is_refused_in_little_memory_and_time(
    adapters, described, tmp_path
):
    empty = b'"%d":{"dtype":"F32","shape":[0],"data_offsets":[0,0]}'
    many = b"{%s}" % b",".join(empty % number for number in range(200_001))
    config = json.loads((adapters["plain"] / CONFIG).read_text())
    bombs = [
        "q{999999999}",
        "((q{999}){999}){999}",
        "(" * 40 + "q" + ")+" * 40,
        "(?x)q{9 9999 9999}",
    ]
    cases = [
        ({"archive": header("zeros", 40 << 30)}, "archiveBytes"),
        ({"archive": gzip.compress(header("x" * (40 << 20)), 1)}, "headerBytes"),
        ({"archive": zipped({str(number): b"" for number in range(100_001)}, 0)}, "limit files"),
        ({"archive": tar({"a/" * 200_000 + CONFIG: b"", "b": b""})}, f"has no {CONFIG}"),
        ({"archive": header("a") + header("b", -512) + bytes(1024)}, "not a whole"),
        ({WEIGHTS: safetensors(b"{%s}" % (b" " * (33 << 20))) + b" "}, "headerBytes"),
        ({WEIGHTS: safetensors(many)}, "limit tensors"),
        *(({CONFIG: json.dumps(config | {"target_modules": b})}, "repeats") for b in bombs),
    ]
    folders = [
        models.edited(adapters["plain"], tmp_path / str(number), files=changes)
        for number, (changes, _) in enumerate(cases)
    ]
    done = subprocess.run(
        [sys.executable, "-P", ROOT / "tests/support/capped.py", *folders],
        input=json.dumps(dataclasses.asdict(described)),
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for verdict, (_, words) in zip(done.stdout.splitlines(), cases, strict=True):
        assert words in verdict


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["files", "patterns", "whiteouts"])
def test_ten_times_the_size_costs_about_ten_times_as_much(kind, adapters, described, tmp_path):
    def cost(size):
        names, place = [f"layers.{number}.x" for number in range(size)], tmp_path / str(size)
        if kind == "files":
            written(place, {files.ARCHIVE: zipped(ADAPTER | dict.fromkeys(names, b""), 0)})
        elif kind == "patterns":
            ranks = {"rank_pattern": dict.fromkeys(names[: size // 5], 1)}
            models.edited(adapters["plain"], place, config=ranks)
        gc.collect()  # else a collection of all the session's objects may fall into the time
        begun = time.thread_time()
        if kind == "files":
            archives.unpack(None, Scratch(place), "it")
        elif kind == "patterns":
            validate(place, described)
        else:
            for _ in range(10):
                image._overlaid(dict.fromkeys(names), dict.fromkeys(f".wh.{n}y" for n in names))
        return time.thread_time() - begun

    assert cost(10_000) < 30 * max(cost(1000), 0.01)
