import json

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from lorafleet_adapters import artifact
from lorafleet_adapters.refusal import Refusal
from lorafleet_server.lora.artifact_file import ArtifactFile


def opened(path, modules):
    artifact.write(artifact.Contents(modules, {}), path)
    return ArtifactFile(path, artifact.read_header(path))


def test_every_dtype_and_shape_reads_as_safetensors_reads_it(tmp_path):
    kinds = (np.float64, np.float32, np.float16, ml_dtypes.bfloat16, np.int64)
    values = np.random.default_rng(0).normal(0, 9, (3, 5))
    parts = {"bias": values[0], "replace": values, "rows.values": values[:0]}
    modules = {str(np.dtype(k)): {n: v.astype(k) for n, v in parts.items()} for k in kinds}
    file = opened(tmp_path / "a", modules)
    ours = {f"{m}/{part}": tensor for m in modules for part, tensor in file.parts(m).items()}
    del file
    torch.testing.assert_close(ours, load_file(tmp_path / "a"), rtol=0, atol=0)


def by_hand(path, starts):
    """Norms of one value each, which is its own place in the file."""
    entries = {
        f"{module}/replace": {"dtype": "F32", "shape": [1], "data_offsets": [4 * at, 4 * at + 4]}
        for module, at in starts.items()
    }
    entries["__metadata__"] = {"lorafleet": json.dumps({"format": 1, "scales": {}})}
    text, values = json.dumps(entries).encode(), np.arange(max(starts.values()) + 1, dtype="<f4")
    path.write_bytes(len(text).to_bytes(8, "little") + text + values.tobytes())
    return ArtifactFile(path, artifact.read_header(path))


def test_tensors_may_lie_in_another_order_than_their_names_or_entries(tmp_path):
    starts = {"c": 1, "a": 2, "b": 0}
    file = by_hand(tmp_path / "a", starts)
    assert {module: file.parts(module)["replace"].item() for module in starts} == starts


def test_a_gap_between_tensors_is_refused(tmp_path):
    with pytest.raises(Refusal, match="is not a lorafleet artifact"):
        by_hand(tmp_path / "a", {"a": 0, "b": 2})


def test_another_dtype_is_refused_by_name(tmp_path):
    with pytest.raises(Refusal, match="norm/replace is U8"):
        opened(tmp_path / "a", {"norm": {"replace": np.ones(3, np.uint8)}}).parts("norm")
