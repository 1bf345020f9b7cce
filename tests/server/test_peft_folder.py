import dataclasses

import numpy as np
import pytest

from lorafleet_adapters import artifact
from lorafleet_adapters.base import VllmLimits
from lorafleet_adapters.refusal import Refusal
from lorafleet_server.sidecar.architecture import describe_any
from lorafleet_server.sidecar.peft_folder import pairs_in


def test_a_module_with_no_scale_is_refused_and_not_left_out(base, tmp_path):
    limits = VllmLimits(8, ["layers.*.mlp.up_proj"])
    described = dataclasses.replace(describe_any(str(base), "base"), vllm=limits)
    first, second = (f"layers.{layer}.mlp.up_proj" for layer in (0, 1))
    outputs, inputs = described.linears[first]
    parts = {"low_rank.a": np.ones((2, inputs)), "low_rank.b": np.ones((outputs, 2))}
    artifact.write(artifact.Contents({first: parts, second: parts}, {first: 1}), tmp_path / "a")
    with pytest.raises(Refusal, match=f"no scale for {second}"):
        pairs_in(tmp_path / "a", described)
