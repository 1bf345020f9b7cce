"""HTTP for the Hub, web servers and registries.

A client's own error may quote a signed URL or a header, so none is shown or chained.
"""

import contextlib
import functools
import logging
import os
import re
import ssl
import time
from collections.abc import Collection, Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus

import httpx

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources.credentials import CA, Settings
from lorafleet_adapters.sources.network.guard import Guard
from lorafleet_adapters.sources.network.proxy import GuardProxy
from lorafleet_adapters.sources.scratch import Scratch

IDLE_SECONDS = 30.0
RETRIES = 3
FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 60
_REDIRECTS = 10

for _name in ("httpx", "httpcore"):  # they log whole URLs
    logging.getLogger(_name).setLevel(logging.WARNING)


class Transport:
    """An HTTP client for one fetch. It obeys the guard, retries, and raises only refusals."""

    def __init__(
        self,
        settings: Settings,
        guard: Guard | None,
        scratch: Scratch,
        where: str,
        retried: Collection[int] = (429, 503),
    ) -> None:
        self._retried = retried
        self._scratch = scratch
        self._where = where
        self._proxy = GuardProxy(guard, scratch.cancelled) if guard else None
        try:
            trust = _trust(settings.authorities(), os.environ.get("SSL_CERT_FILE"))
            headers = {"User-Agent": "lorafleet", "Accept-Encoding": "identity"}
            proxy = self._proxy.proxy_url if self._proxy else None
            self._client = httpx.Client(
                verify=trust, timeout=IDLE_SECONDS, headers=headers, proxy=proxy
            )
        except (OSError, ValueError, ImportError, httpx.InvalidURL) as error:
            cause = f"SSL_CERT_FILE or a proxy variable is unusable ({type(error).__name__})"
            raise unavailable(where, cause) from None

    def close(self) -> None:
        """Closes its connections and its proxy."""
        self._client.close()
        if self._proxy:
            self._proxy.close()

    @contextlib.contextmanager
    def open(
        self,
        url: httpx.URL | str,
        headers: Mapping[str, str],
        method: str = "GET",
        until: str | None = None,
    ) -> Iterator[httpx.Response]:
        """Gives the response after any redirects and rate limits, with its body unread.

        It stops at a redirect that has the header named by `until`.
        """
        begun = time.monotonic()
        try:
            request = self._client.build_request(method, url, headers=headers)
            with contextlib.closing(self._follow(request, until)) as response:
                # Any other packing can turn one read into more bytes than there is memory.
                packing = response.headers.get("content-encoding", "").lower()
                if re.search(r"br|zstd|(gzip|deflate).*(gzip|deflate)", packing):
                    raise unavailable(self._where, "it compresses in a way that was not asked for")
                yield response
        except (httpx.InvalidURL, httpx.UnsupportedProtocol, UnicodeError):
            message = f"{self._where} is not, or does not lead to, a valid URL. Check it."
            raise Refusal(Reason.SOURCE_NOT_FOUND, message) from None
        except httpx.HTTPError as error:
            failure = self._proxy.failure_since(begun, self._where) if self._proxy else None
            raise failure or unavailable(self._where, cause_of(error)) from None

    def _follow(self, request: httpx.Request, until: str | None) -> httpx.Response:
        for _ in range(_REDIRECTS):
            response = self._send(request)
            following = response.next_request  # without Authorization, if to another origin
            if following is None or (until and until in response.headers):
                return response
            response.close()
            if (request.url.scheme, following.url.scheme) == ("https", "http"):
                message = f"{self._where} redirects from HTTPS to plain HTTP. Correct the server."
                raise Refusal(Reason.SOURCE_FORBIDDEN, message)
            request = following
        message = f"{self._where} redirects more than {_REDIRECTS} times. Check the URL."
        raise Refusal(Reason.SOURCE_NOT_FOUND, message)

    def _send(self, request: httpx.Request) -> httpx.Response:
        attempt = 0
        while True:
            self._scratch.pause()
            response = self._client.send(request, stream=True)
            if response.status_code not in self._retried or attempt >= RETRIES:
                return response
            asked = retry_after(response.headers)
            seconds = FIRST_PAUSE_SECONDS * 2**attempt if asked is None else asked
            if seconds > LONGEST_PAUSE_SECONDS:
                return response
            response.close()
            self._scratch.pause(seconds)
            attempt += 1


@functools.lru_cache(maxsize=16)
def _trust(authorities: str | None, _bundle: str | None) -> ssl.SSLContext:
    """Cached, since reading the public roots costs more than a poll does."""
    context = httpx.create_ssl_context()
    if authorities:
        context.load_verify_locations(cadata=authorities)
    return context


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a response asks its client to wait, if it says."""
    asked = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]{1,9}", asked):
        return int(asked)
    if (date := parsedate_tz(asked)) and date[0] <= 9999:
        return max(0, mktime_tz(date) - time.time())
    window = re.search(r"\br=0\s*;\s*t=([0-9]{1,9})", headers.get("ratelimit", ""))  # the Hub's
    return int(window[1]) if window else None


def is_transient(status: int) -> bool:
    """Whether the same request may succeed later."""
    return status in (407, 408, 425, 429) or status >= 500


def refusal_for(status: int, where: str, credentials: str) -> Refusal:
    """The refusal for an HTTP error. `credentials` is the remedy for a 401 or a 403."""
    if is_transient(status):
        return unavailable(where, status_text(status))
    if status in (401, 403):
        message = f"access to {where} is denied ({status_text(status)}). {credentials}"
        return Refusal(Reason.SOURCE_FORBIDDEN, message)
    message = f"there is nothing to read at {where} ({status_text(status)}). Check the URI."
    return Refusal(Reason.SOURCE_NOT_FOUND, message)


def unavailable(where: str, cause: str) -> Refusal:
    """The refusal for a source that cannot be reached. It is retried."""
    return Refusal(Reason.SOURCE_UNAVAILABLE, f"{where} could not be reached: {cause}.")


def status_text(status: int) -> str:
    """A status with its phrase, such as `HTTP 404 Not Found`."""
    phrase = next((known.phrase for known in HTTPStatus if known == status), "")
    return f"HTTP {status} {phrase}".strip()


def cause_of(error: Exception) -> str:
    """Says why a connection failed. It goes by the error's text, since clients' types differ."""
    causes = {
        "certificate": f"its certificate is not trusted; give its CA in {CA} or SSL_CERT_FILE",
        "timed ?out|timeout(?!:)": "it stopped answering",
        "dns error|not known|name resolution": "its host name is not known",
        "refused": "the connection was refused",
        "wrong.version.number|InvalidContentType": "it does not speak HTTPS",
    }
    text = f"{type(error).__name__} {error}"
    found = (cause for sign, cause in causes.items() if re.search(sign, text, re.IGNORECASE))
    return next(found, f"the connection failed ({type(error).__name__})")
