import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from lorafleet_adapters import artifact
from lorafleet_adapters.refusal import Refusal
from lorafleet_server.models.artifact_file import ArtifactFile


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


def test_another_dtype_is_refused_by_name(tmp_path):
    with pytest.raises(Refusal, match="norm/replace is U8"):
        opened(tmp_path / "a", {"norm": {"replace": np.ones(3, np.uint8)}}).parts("norm")
