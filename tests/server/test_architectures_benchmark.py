"""The comparison in benchmarks/architectures.py tells right answers from wrong ones."""

import runpy
from pathlib import Path

import pytest

from lorafleet_server.models.decoder import Decoder
from support import engines

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "architectures.py"


@pytest.fixture
def verdict(tmp_path):
    check = runpy.run_path(str(SCRIPT))["check"]
    return lambda: check("llama", tmp_path, {}, on_failure=lambda _: None)[0]


def test_a_native_family_is_exact(verdict):
    assert verdict() == "exact"


def test_an_adapter_that_is_left_out_is_wrong(verdict, monkeypatch):
    real = engines.Driver.submit

    def submit(self, prompt, adapter, **sampling):
        return real(self, prompt, None if adapter == "second" else adapter, **sampling)

    monkeypatch.setattr(engines.Driver, "submit", submit)
    assert verdict() == "WRONG"


def test_a_small_fault_in_decode_alone_is_wrong(verdict, monkeypatch):
    real = Decoder.forward

    def forward(self, batch, cache):
        return real(self, batch, cache) * (1.001 if batch.positions.min() > 0 else 1)

    monkeypatch.setattr(Decoder, "forward", forward)
    assert verdict() == "WRONG"
