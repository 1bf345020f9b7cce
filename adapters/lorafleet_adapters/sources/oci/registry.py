"""The pull side of the OCI distribution protocol: references, logins, manifests and blobs."""

import base64
import contextlib
import fnmatch
import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

import httpx

from lorafleet_adapters.refusal import Reason, Refusal, invalid
from lorafleet_adapters.sources.credentials import CA, Keys, Settings, basic, forbidden
from lorafleet_adapters.sources.location import Source, redacted
from lorafleet_adapters.sources.network import transport
from lorafleet_adapters.sources.scratch import Scratch, verified

_DIGEST = "sha256:[0-9a-f]{64}"
_REFERENCE = re.compile(
    r"oci://(?P<host>[\w.-]+(?::\d+)?|\[[0-9a-fA-F:]+\](?::\d+)?)"
    r"/(?P<repository>[a-z0-9][a-z0-9._-]*(?:/[a-z0-9][a-z0-9._-]*)*)"
    rf"(?::(?P<tag>\w[\w.-]{{0,127}}))?(?:@(?P<digest>{_DIGEST}))?/?",
    re.ASCII,
)
_MANIFESTS = (
    "application/vnd.oci.image.manifest.v1+json, application/vnd.oci.image.index.v1+json, "
    "application/vnd.docker.distribution.manifest.v2+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json"
)
_MAX_DOCUMENT_BYTES = 4 << 20
_CONFIG = ".dockerconfigjson"
_PLAIN = "OCI_PLAIN_HTTP_HOSTS"
_KEYS = f"{_CONFIG}, or username and password"
_REMEDY = f"Check the name, and give a secretRef with {_KEYS}."
_DOCKER_HUB = dict.fromkeys(("docker.io", "index.docker.io"), "registry-1.docker.io")


class Registry:
    """A client for one repository in an OCI registry, which logs in when it is asked to."""

    def __init__(self, source: Source, scratch: Scratch) -> None:
        self.where = redacted(source.uri)
        parts = _REFERENCE.fullmatch(source.uri)
        if parts is None or not _is_host(parts["host"]):
            form = "oci://registry/repository:tag or @sha256:..., with the repository in lower case"
            raise Refusal(Reason.SOURCE_NOT_FOUND, f"{self.where} is not of the form {form}.")
        host, name = _DOCKER_HUB.get(parts["host"], parts["host"]), parts["repository"]
        if host in _DOCKER_HUB.values() and "/" not in name:
            name = f"library/{name}"
        pinned = source.pinned if re.fullmatch(_DIGEST, source.pinned or "") else None
        self.reference: str = parts["digest"] or pinned or parts["tag"] or "latest"
        settings = Settings(source.secret, source.defaults, source.ambient)
        settings.require_any("oci", _KEYS, _CONFIG, "username", "password", CA, _PLAIN)
        self._login = _login(settings, f"{host}/{name}")
        self._authorization: dict[str, str] = {}
        self._scope = f"repository:{name}:pull"
        self._web = transport.Transport(settings, source.guard, scratch, self.where)
        self._url = httpx.URL(f"{self._scheme(host, settings)}://{host}/v2/{name}/")

    def close(self) -> None:
        """Closes its connections."""
        self._web.close()

    def digest(self) -> str:
        """The manifest's digest, by a HEAD, which registries do not count as a pull."""
        with self._open(f"manifests/{self.reference}", "HEAD") as response:
            digest: str = response.headers.get("docker-content-digest", "")
        return digest if re.fullmatch(_DIGEST, digest) else self.manifest(self.reference)[0]

    def manifest(self, reference: str) -> tuple[str, Any]:
        """The digest and the JSON of the manifest with this tag or digest."""
        with self._open(f"manifests/{reference}") as response:
            body = self._document(response)
        if reference.startswith("sha256:"):
            body = b"".join(verified([body], reference, f"the manifest of {self.where}"))
        return f"sha256:{hashlib.sha256(body).hexdigest()}", _parsed(body)

    def blob(self, digest: str) -> Iterator[bytes]:
        """Streams a blob, and checks its digest."""
        with self._open(f"blobs/{digest}") as response:
            yield from verified(response.iter_bytes(), digest, f"a layer of {self.where}")

    def _scheme(self, host: str, settings: Settings) -> str:
        layers = [settings.own] if settings.own else settings.operators  # whoever owns the login
        listed = (keys.text(_PLAIN) or "" for keys in layers)
        if host in re.split(r"[\s,]+", ",".join(listed)):
            return "http"
        if re.fullmatch(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", host):  # as Docker has it
            try:
                with self._web.open(f"https://{host}/v2/", {}):
                    return "https"
            except Refusal as refusal:
                return "https" if CA in refusal.message else "http"
        return "https"

    @contextlib.contextmanager
    def _open(self, path: str, method: str = "GET") -> Iterator[httpx.Response]:
        for may_log_in in (True, False):  # a token may also expire between two layers
            headers = {"Accept": f"{_MANIFESTS}, */*"} | self._authorization
            with self._web.open(self._url.join(path), headers, method) as response:
                status = response.status_code
                if status == 200:
                    yield response
                    return
                # The store that a blob is redirected to may not ask for the registry's login.
                if not (may_log_in and status == 401 and response.url.netloc == self._url.netloc):
                    raise transport.refusal_for(status, self.where, _REMEDY)
            self._log_in(response.headers.get("www-authenticate", ""))

    def _log_in(self, challenge: str) -> None:
        login = {"Authorization": self._login} if self._login else {}
        if not challenge.lower().startswith("bearer"):
            self._authorization = login
            return
        pairs = re.findall(r'(\w+)=(?:"([^"]*)"|([^\s,]+))', challenge)
        asked = {name.lower(): quoted or bare for name, quoted, bare in pairs}
        realm = asked.get("realm", "")
        if not realm.startswith(("https://", f"{self._url.scheme}://")):
            message = f"{self.where} names no token service with HTTPS. Correct the registry."
            raise Refusal(Reason.SOURCE_FORBIDDEN, message)
        query = httpx.QueryParams(service=asked.get("service", ""), scope=self._scope)
        with self._web.open(f"{realm}{'&' if '?' in realm else '?'}{query}", login) as response:
            if response.status_code != 200:
                raise transport.refusal_for(response.status_code, self.where, _REMEDY)
            answer = _parsed(self._document(response))
        token = answer.get("token") or answer.get("access_token")
        if not isinstance(token, str):
            raise transport.unavailable(self.where, "its token service gave no token")
        self._authorization = {"Authorization": f"Bearer {token}"}

    def _document(self, response: httpx.Response) -> bytes:
        body = bytearray()
        for chunk in response.iter_bytes():
            body += chunk
            if len(body) > _MAX_DOCUMENT_BYTES:
                raise invalid(f"{self.where} gives no manifest of a usual size. Check the URI.")
        return bytes(body)


def _is_host(text: str) -> bool:
    try:
        return (httpx.URL(f"https://{text}").port or 0) < 1 << 16
    except (httpx.InvalidURL, UnicodeError):
        return False


def _parsed(body: bytes | str) -> dict[str, Any]:
    """Parses a JSON object. Anything else gives an empty one, so that every field is missing."""
    try:
        found = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def _login(settings: Settings, repository: str) -> str | None:
    """The Authorization header, if any. Of the operator's logins, only this registry's is used."""
    for keys in settings.credentials:
        if login := _docker_login(keys, repository):
            return login
    login = settings.own.basic() if settings.own else None
    if settings.own and settings.own.text(_CONFIG) and not login:
        raise forbidden(f"{_CONFIG} has no user and password for {repository.partition('/')[0]}.")
    return login


def _docker_login(keys: Keys, repository: str) -> str | None:
    text = keys.text(_CONFIG)
    if text is None:
        return None
    try:
        entries = _parsed(text)["auths"]
        names = sorted((name for name in entries if _covers(name, repository)), key=len)
        entry = entries[names[-1]] if names else {}
        if entry.get("auth"):
            user, _, password = base64.b64decode(entry["auth"]).decode().partition(":")
        else:
            user, password = entry.get("username", ""), entry.get("password", "")
        return basic(user, password.rstrip("\r\n")) if password else None
    except (KeyError, TypeError, ValueError, AttributeError):
        raise forbidden(f"{_CONFIG} is not Docker's config.json, with its auths.") from None


def _covers(name: str, repository: str) -> bool:
    """Whether a Docker login's name, which may have a scheme, a path or a `*`, applies here."""
    name = re.sub(r"^https?://|(/v[12])?/?$", "", name)
    (pattern, _, prefix), (host, _, path) = name.partition("/"), repository.partition("/")
    patterns, labels = _DOCKER_HUB.get(pattern, pattern).split("."), host.split(".")
    same_host = pattern == host or (
        len(patterns) == len(labels) and all(map(fnmatch.fnmatchcase, labels, patterns))
    )
    return same_host and (not prefix or f"{path}/".startswith(f"{prefix}/"))
