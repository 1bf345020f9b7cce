"""What a source is told by its object's Secret, the operator's Secret and the environment.

Settings such as an endpoint are inherited in that order. Credentials are not: an object with a
Secret has that Secret's alone, so the operator's never reach an endpoint that an object names.
A source that is not `ambient` never has the operator's.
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
    """One Secret, or the environment, without what editors and shells add to a value."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self.values = {name.upper(): text.lstrip("\ufeff") for name, text in values.items()}

    def text(self, *names: str) -> str | None:
        """The first that is set and not empty."""
        for name in names:
            text = self.values.get(name.upper(), "").strip()
            # `kubectl create secret --from-env-file` keeps the quotes.
            if text := re.sub(r"""\A(["'])(.*)\1\Z""", r"\2", text, flags=re.DOTALL):
                return text
        return None

    def word(self, *names: str) -> str | None:
        """A value that goes into a header or a URL."""
        text = self.text(*names)
        if text and not re.fullmatch(r"[!-~]+", text):
            raise forbidden(f"{names[0]} has a space, a line break or a non-ASCII character in it.")
        return text

    def bearer(self, *names: str) -> str | None:
        text = re.sub(r"(?i)^bearer\s+", "", self.text(*names) or "")
        return Keys({names[0]: text}).word(names[0])

    def basic(self) -> str | None:
        """An Authorization header from the keys of a kubernetes.io/basic-auth Secret."""
        user, password = self.text("username"), self.values.get("PASSWORD", "").rstrip("\r\n")
        return basic(user or "", password) if user or password else None


class Settings:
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
        """A Secret that would be ignored is a mistake: most often a key has another name."""
        if self.own and not self.own.text(*names):
            raise forbidden(f"the Secret has no key for {scheme}:// sources. It needs {expected}.")


def word_in(layers: list[Keys], *names: str) -> str | None:
    return next(filter(None, (keys.word(*names) for keys in layers)), None)


def endpoint_in(layers: list[Keys], *names: str) -> str | None:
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
    """Python's parser takes hosts on which obstore's panics, such as 127.0.0.999."""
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
    return "Basic " + base64.b64encode(f"{user}:{password}".encode(errors="replace")).decode()


def forbidden(problem: str) -> Refusal:
    return Refusal(Reason.SOURCE_FORBIDDEN, f"{problem} Correct the Secret.")
