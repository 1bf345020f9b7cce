"""Registries against a stand-in: logins, and layouts that no program here pushes."""

import base64
import hashlib
import json

import pytest

from lorafleet_adapters.sources.credentials import basic
from lorafleet_adapters.sources.files import CONFIG
from support.registry import add, push, push_files, titled
from support.sites import Site
from support.sources import (
    ADAPTER,
    HIDDEN,
    TEMPLATE,
    UNNEEDED,
    WEIGHTS,
    download,
    fetch,
    refusal,
    tar,
    within,
)

pytest_plugins = ["support.no_cloud"]
pytestmark = pytest.mark.usefixtures("site")
LOGIN = basic("me", HIDDEN)


def docker_config(name):
    entry = {"auth": base64.b64encode(f"me:{HIDDEN}\n".encode()).decode()}
    return {".dockerconfigjson": "\ufeff" + json.dumps({"auths": {name: entry}})}


@pytest.mark.parametrize("body", ["cncf", "cnai"])
def test_modelpack_layers_are_read_by_name(site, body):
    def modelpack(site, path, data, form="raw"):
        kind, notes = f"application/vnd.{body}.model.weight.v1.{form}", f"org.{body}.model.filepath"
        return add(site, "blobs", data, mediaType=kind, annotations={notes: path})

    layers = [titled(site, name, data) for name, data in UNNEEDED.items()]
    layers += [
        modelpack(site, CONFIG, ADAPTER[CONFIG]),
        modelpack(site, WEIGHTS, tar({WEIGHTS: ADAPTER[WEIGHTS]}, "gz"), "tar+gzip"),
        modelpack(site, TEMPLATE, tar({TEMPLATE: ADAPTER[TEMPLATE]}), "tar"),
        modelpack(site, "data.csv", tar({"data.csv": b"1"}), "tar"),
    ]
    assert download(push(site, {"layers": layers}))[0] == ADAPTER
    assert len(site.files_read()) == 1 + len(ADAPTER)


@pytest.mark.parametrize("marks", ["paths", "author", "titles"])
def test_a_modelcar_by_olot_has_a_titled_tar_for_each_file(site, marks):
    def layer(name, data, packing=""):
        notes = {"org.opencontainers.image.title": name}
        if marks == "paths":
            notes["olot.layer.content.inlayerpath"] = f"/models/{name}"
            notes["olot.layer.content.type"] = "file"
        packed = tar({f"/models/{name}": data}, packing)
        return add(site, "blobs", packed, mediaType=kind, annotations=notes)

    kind = "application/vnd.oci.image.layer.v1.tar"
    system = add(site, "blobs", tar({"bin/sh": b"shell"}, "gz"), mediaType=f"{kind}+gzip")
    layers = [system, *(layer(*file) for file in ADAPTER.items()), layer("README.md", b"", "gz")]
    notes = {} if marks == "titles" else {"io.opendatahub.author": "olot"}
    assert download(push(site, {"layers": layers, "annotations": notes}))[0] == ADAPTER
    assert len(site.files_read()) == 1 + len(ADAPTER)


def test_an_images_layers_lie_over_each_other_under_an_index(site):
    contents = [
        within("old", ADAPTER) | within("older", ADAPTER) | {"bin/sh": "/bin/busybox"},
        within("models", ADAPTER | {WEIGHTS: b"replaced", "tokenizer.json": b"{}"}),
        {".wh.old": b"", "older/.wh..wh..opq": b"", "models/.wh.tokenizer.json": b""},
        {f"models/{WEIGHTS}": ADAPTER[WEIGHTS]},
    ]
    kind = "application/vnd.docker.image.rootfs.diff.tar.gzip"
    image = {"layers": [add(site, "blobs", tar(files, "gz"), mediaType=kind) for files in contents]}
    index = [
        add(site, "manifests", b"{}", platform={"os": "unknown"}),
        add(site, "manifests", json.dumps(image).encode(), platform={"os": "linux"}),
    ]
    assert fetch(push(site, {"manifests": index}))[0] == ADAPTER


@pytest.mark.parametrize("data", [b"other weights", b"first weights and more"])
def test_a_blob_that_is_not_its_digest_is_refused(site, data):
    uri = push_files(site, ADAPTER)
    site.files[f"/v2/acme/sql/blobs/sha256:{hashlib.sha256(ADAPTER[WEIGHTS]).hexdigest()}"] = data
    assert refusal(uri).startswith("SourceUnavailable: a layer of")


def test_a_manifest_that_is_not_its_digest_is_refused(site):
    site.files[f"/v2/acme/sql/manifests/sha256:{'0' * 64}"] = b'{"layers": []}'
    assert "arrived damaged" in refusal(f"oci://{site.host}/acme/sql@sha256:{'0' * 64}")


@pytest.mark.parametrize(
    "manifest", [[], {"layers": 1}, {"layers": [{"digest": "../x", "size": 1}]}]
)
def test_a_malformed_manifest_is_refused(site, manifest):
    assert refusal(push(site, manifest)).startswith("InvalidAdapter")


def test_a_token_is_got_with_the_login_and_does_not_follow_a_blob(site):
    uri = push_files(site, ADAPTER)
    with Site() as blobs:
        blobs.files = site.files

        def guard(request):
            given = request.headers["Authorization"]
            if request.path == "/token":
                assert request.query == {"service": "reg", "scope": "repository:acme/sql:pull"}
                return (200, {}, b'{"token": "t"}') if given == LOGIN else (401, {}, b"")
            if given != "Bearer t":
                challenge = f'Bearer realm="{site.url}/token",service="reg"'
                return 401, {"WWW-Authenticate": challenge}, b""
            return "/blobs/" in request.path and (307, {"Location": blobs.url + request.path}, b"")

        site.intercept = guard
        assert fetch(uri, secret=docker_config(f"https://{site.host}/v1/"))[0] == ADAPTER
        assert blobs.authorizations() == {None}
        assert refusal(uri).startswith("SourceForbidden")

        theirs = {"WWW-Authenticate": f'Bearer realm="{blobs.url}/token"'}
        blobs.intercept = lambda _: (401, theirs, b"")
        assert refusal(uri, secret=docker_config(site.host)).startswith("SourceForbidden")
        assert blobs.authorizations() == {None}


def test_a_login_goes_only_to_the_registry_that_it_is_for(site):
    uri = push_files(site, ADAPTER)
    challenge = 401, {"WWW-Authenticate": 'Basic realm="reg"'}, b""
    site.intercept = lambda request: request.headers["Authorization"] != LOGIN and challenge
    pair = {"username": "me", "password": HIDDEN}
    for name in ("other.example", f"{site.host}/ac", "*"):
        assert refusal(uri, defaults=docker_config(name) | pair).startswith("SourceForbidden")
    assert "no user and password for" in refusal(uri, secret=docker_config("other.example"))
    assert "not Docker's config.json" in refusal(uri, secret={".dockerconfigjson": HIDDEN})
    assert "Forbidden" in refusal(uri, defaults=docker_config(site.host), ambient=False)
    assert site.authorizations() == {None}
    assert download(uri, secret=pair)[0] == ADAPTER
    for name in (f"{site.host}/acme", site.host.replace("127", "*")):
        assert download(uri, defaults=docker_config(name))[0] == ADAPTER


@pytest.mark.parametrize("rest", ["", "/Upper:v1", "/a/../b", "/sql@sha256:short", "/sql:v1?x"])
def test_a_malformed_reference_says_the_form(site, rest):
    assert "not of the form" in refusal(f"oci://{site.host}{rest}")


@pytest.mark.parametrize("host", ["127.0.0.256", "[:::1]", "127.0.0.1:500000"])
def test_a_mistyped_address_says_the_form(host):
    assert "not of the form" in refusal(f"oci://{host}/sql")
