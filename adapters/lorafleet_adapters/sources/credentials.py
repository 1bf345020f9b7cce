"""A source's credentials and settings: from its own Secret, the operator's, and the environment.

Settings such as an endpoint are inherited in that order. Credentials are not: an object with a
Secret uses only that Secret's, so the operator's never reach an endpoint that an object names. A
source that is not `ambient` never gets the operator's.
"""

import base64
import ipaddress
import os
import re
import ssl
from collections.abc import Mapping
from urllib.parse import SplitResult, urlsplit

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources.network.guard import is_name

CA = "ca.crt"


class Keys:
    """The values of one Secret or of the environment, less what editors and shells add to them."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self.values = {name.upper(): text.lstrip("\ufeff") for name, text in values.items()}

    def text(self, *names: str) -> str | None:
        """The value of the first of these names that is set and not empty."""
        for name in names:
            text = self.values.get(name.upper(), "").strip()
            # `kubectl create secret --from-env-file` keeps the quotes.
            if text := re.sub(r"""\A(["'])(.*)\1\Z""", r"\2", text, flags=re.DOTALL):
                return text
        return None

    def word(self, *names: str) -> str | None:
        """As `text`, for a value that must be fit for a header or a URL."""
        text = self.text(*names)
        if text and not re.fullmatch(r"[!-~]+", text):
            raise forbidden(f"{names[0]} has a space, a line break or a non-ASCII character in it.")
        return text

    def bearer(self, *names: str) -> str | None:
        """As `word`, for a token that may have been pasted with `Bearer` before it."""
        text = re.sub(r"(?i)^bearer\s+", "", self.text(*names) or "")
        return Keys({names[0]: text}).word(names[0])

    def basic(self) -> str | None:
        """An Authorization header from the keys of a kubernetes.io/basic-auth Secret."""
        user, password = self.text("username"), self.values.get("PASSWORD", "").rstrip("\r\n")
        return basic(user or "", password) if user or password else None


class Settings:
    """The layers of keys that apply to one source, and which of them may give credentials."""

    def __init__(
        self, secret: Mapping[str, str] | None, defaults: Mapping[str, str], ambient: bool = True
    ) -> None:
        self.own = None if secret is None else Keys(secret)
        self.operators = operators = [Keys(defaults), Keys(os.environ)]
        self.layers = [self.own, *operators] if self.own else operators
        # Whether it acts as this process: with its keys, its token files and its identity.
        self.ambient = ambient and self.own is None
        self.credentials = operators if self.ambient else [self.own] if self.own else []

    def authorities(self) -> str | None:
        """Certificates to trust beside the system's, as PEM."""
        text = "\n".join(filter(None, (keys.text(CA) for keys in self.layers)))
        if not text:
            return None
        pem = "\n".join(re.findall(r"(?s)-----BEGIN CERTIFICATE.*?END CERTIFICATE-----", text))
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
        except (ssl.SSLError, ValueError, TypeError):
            raise forbidden(f"{CA} holds no certificate in PEM form.") from None
        return pem

    def require_any(self, scheme: str, expected: str, *names: str) -> None:
        """Refuses a Secret that has none of these keys, since one is probably misnamed."""
        if self.own and not self.own.text(*names):
            raise forbidden(f"the Secret has no key for {scheme}:// sources. It needs {expected}.")


def word_in(layers: list[Keys], *names: str) -> str | None:
    """The value from the first layer that has one of these names."""
    return next(filter(None, (keys.word(*names) for keys in layers)), None)


def endpoint_in(layers: list[Keys], *names: str) -> str | None:
    """As `word_in`, for an endpoint's URL, which is checked. It defaults to HTTPS."""
    text = word_in(layers, *names)
    if text is None:
        return None
    url = text if "://" in text else f"https://{text}"
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and _has_host(parts) and parts.port != 0
    except ValueError:
        sound = False
    if not sound or re.search(r"""[@?#"<>\\^`{|}]""", url):
        message = f"{names[-1]} is not a URL like https://host:9000. Correct it."
        raise Refusal(Reason.SOURCE_NOT_FOUND, message)
    return url.rstrip("/")


def _has_host(url: SplitResult) -> bool:
    """Whether the host is well formed. Python takes 127.0.0.999, on which obstore panics."""
    host = re.sub(r":[0-9]*\Z", "", url.netloc)
    try:
        if inside := re.fullmatch(r"\[([^%]+)\]", host):
            ipaddress.IPv6Address(inside[1])
        elif not is_name(host):
            ipaddress.IPv4Address(host)
    except ValueError:
        return False
    return True


def basic(user: str, password: str) -> str:
    """The value of an Authorization header for HTTP basic authentication."""
    return "Basic " + base64.b64encode(f"{user}:{password}".encode(errors="replace")).decode()


def forbidden(problem: str) -> Refusal:
    """The refusal for a Secret that cannot be used."""
    return Refusal(Reason.SOURCE_FORBIDDEN, f"{problem} Correct the Secret.")
