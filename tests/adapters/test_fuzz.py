"""Whatever a parser is given, it gives a result or a refusal."""

import contextlib
import json
import shutil

import httpx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from lorafleet_adapters import artifact
from lorafleet_adapters.reading import config, fields, keys
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources import archives, files
from lorafleet_adapters.sources.buckets import clients
from lorafleet_adapters.sources.network import transport
from lorafleet_adapters.sources.network.guard import Guard
from lorafleet_adapters.sources.scratch import Scratch
from lorafleet_adapters.validation import patterns
from lorafleet_adapters.validation.validate import validate
from support.fuzz import EXAMPLES, JSON, damaged, made_of
from support.models import CONFIG, WEIGHTS
from support.sources import ADAPTER, get_revision, tar, written, zipped

pytestmark = [pytest.mark.slow, pytest.mark.timeout(60 + EXAMPLES)]
fuzz = settings(max_examples=EXAMPLES)

_SYNTAX = r"( ) (? [ ] { } {2} * + | \ . ^ q_proj \1 \p \N ?P< > <= e x V1 L a u - : R"
PATTERN = made_of(*_SYNTAX.split())
KEY = made_of(
    *("base_model.model.", "model.", "layers.0.", "self_attn.", "q_proj", "qkv_proj", "lm_head"),
    *("embed_tokens", "norm", ".lora_A", ".lora_B", ".weight", ".bias", ".default", ".base_layer"),
    *(".modules_to_save", ".lora_magnitude_vector", ".token_adapter.trainable_tokens_delta", ".m"),
)
MLX = ["lora_parameters", "fine_tune_type", "num_layers", "rank", "scale", "keys", "model"]
SECRET_KEYS = [
    *("HF_TOKEN", "HF_ENDPOINT", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"),
    *("GOOGLE_SERVICE_ACCOUNT_KEY", "AZURE_STORAGE_CONNECTION_STRING", "AZURE_STORAGE_ACCOUNT"),
    *("HTTP_BEARER_TOKEN", "username", "password", ".dockerconfigjson", "ca.crt"),
]
SCHEMES = ["hf://", "s3://", "gs://", "az://", "http://", "https://", "oci://", "file://", "./", ""]
URI_REST = made_of(*"a/.:@[]?#%\\\0\n", "a/b", "..", "::1", "%2f", ":99999", ".zip", "xn--")


def refusals():
    return contextlib.suppress(Refusal)


@pytest.fixture(scope="module")
def copy(adapters, tmp_path_factory):
    def fresh():
        shutil.rmtree(folder)
        return shutil.copytree(adapters["plain"], folder)

    folder = tmp_path_factory.mktemp("fuzz")
    return fresh


@fuzz
@given(st.dictionaries(st.sampled_from(sorted(fields.USED)), JSON | PATTERN, max_size=2))
def test_a_config(copy, described, changes):
    folder = copy()
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))
    with refusals():
        validate(folder, described)


@fuzz
@given(*[st.dictionaries(st.sampled_from(MLX), JSON, max_size=2)] * 2)
def test_an_mlx_config(outer, inner):
    with refusals():
        saved = {"lora_parameters": {"rank": 4, "scale": 2.0} | inner} | outer
        config.parse(saved, 2, False).targets("model.layers.0.mlp.up_proj")


@fuzz
@given(PATTERN)
def test_a_pattern(pattern):
    with contextlib.suppress(*patterns.ERRORS):
        patterns.compiled(pattern).search("q_proj", timeout=1)


@fuzz
@given(KEY, st.lists(st.sampled_from([0, 1, 4, 72, 259]), max_size=2))
def test_a_key(copy, described, key, shape):
    with refusals():
        keys.parse(key)
        folder = copy()
        save_file(load_file(folder / WEIGHTS) | {key: np.ones(shape, "f")}, folder / WEIGHTS)
        validate(folder, described)


@fuzz
@given(st.data())
def test_damaged_weights(copy, described, data):
    folder = copy()
    (folder / WEIGHTS).write_bytes(data.draw(damaged((folder / WEIGHTS).read_bytes(), 3000)))
    with refusals():
        validate(folder, described)


@fuzz
@given(st.data())
def test_a_damaged_archive(tmp_path, data):
    linked = tar(ADAPTER | {"x" * 120: WEIGHTS})
    whole = data.draw(st.sampled_from([linked, tar(ADAPTER, "xz"), zipped(ADAPTER)]))
    written(tmp_path, {files.ARCHIVE: data.draw(damaged(whole, 4500))})
    with refusals():
        archives.unpack(None, Scratch(tmp_path), "it")
    assert {path.name for path in tmp_path.iterdir()} <= set(ADAPTER)


@fuzz
@given(
    st.dictionaries(
        st.sampled_from(["format", "scales", "vocab_size", "text", "shared_replace"]),
        JSON,
        max_size=2,
    ),
    st.data(),
)
def test_an_artifact(tmp_path, changes, data):
    metadata = {"lorafleet": json.dumps({"format": 1, "scales": {}} | changes)}
    save_file({"m/bias": np.ones(2, "f")}, path := tmp_path / "a", metadata)
    with refusals():
        artifact.read_header(path)
    path.write_bytes(data.draw(damaged(path.read_bytes())))
    with refusals():
        artifact.read_header(path)


@fuzz
@given(
    st.tuples(st.sampled_from(SCHEMES), st.just("a/b") | URI_REST).map("".join),
    st.none() | URI_REST,
    st.none() | st.dictionaries(st.sampled_from(SECRET_KEYS), URI_REST | JSON.map(json.dumps)),
)
def test_a_uri_and_its_secret(tmp_path, monkeypatch, uri, subfolder, secret):
    def no_request(*_):
        raise httpx.ConnectError("nothing is sent")

    def no_client(*_):
        raise Refusal(Reason.SOURCE_UNAVAILABLE, "nothing is sent")

    monkeypatch.setattr(transport.Transport, "_send", no_request)
    monkeypatch.setattr(clients.Access, "client", no_client)
    with pytest.raises(Refusal):
        get_revision(uri, subfolder=subfolder, secret=secret, root=tmp_path, guard=Guard())
