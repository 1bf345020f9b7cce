"""An artifact that the first release stored, with PEFT's answers. It is never written again."""

import json
import zlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorafleet_adapters import artifact
from lorafleet_adapters.storage.store import Store
from support import models
from support.engines import Driver

FOLDER = Path(__file__).parent / "format_1"
(DIGEST,) = Store(FOLDER).digests()
KNOWN = json.loads((FOLDER / "answers.json").read_text())


def make_base(folder):
    """Its weights follow from their names, and from no library's random numbers."""
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    models.make_base(folder, attention_bias=True, num_key_value_heads=1, **sizes)
    weights = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        numbers = [zlib.crc32(f"{n * n}{name}".encode()) % 127 - 63 for n in range(tensor.numel())]
        weights[name] = torch.tensor(numbers).view(tensor.shape) / 256 + ("norm" in name)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_it_opens_whole():
    assert Store(FOLDER).holds(DIGEST)
    header = artifact.read_header(Store(FOLDER).path(DIGEST))
    assert {part for parts in header.shapes.values() for part in parts} == {
        *("low_rank.a", "low_rank.b", "magnitude", "bias", "replace", "rows.ids", "rows.values")
    }
    assert header.vocab_size == 262 and header.scales["layers.1.mlp.up_proj"] == 2
    assert [token["content"] for token in header.text.added_tokens] == ["<end>", "<turn>", "pirate"]
    assert header.text.chat_template.endswith("<turn>") and header.text.stop_tokens == ["<end>"]
    assert header.text.special_tokens == {"eos_token": "<end>"}


@pytest.mark.slow
def test_it_answers_as_peft_did(tmp_path):
    driver = Driver(make_base(tmp_path))
    name = driver.add_artifact("stored", Store(FOLDER).path(DIGEST), 262)
    for known in KNOWN:
        answer = driver.ask(known["prompt"], name)
        assert answer.tokens == known["tokens"]
        assert answer.logprobs == pytest.approx(known["logprobs"], abs=1e-4)
