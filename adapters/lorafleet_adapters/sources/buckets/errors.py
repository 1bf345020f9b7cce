"""Turns obstore's errors into refusals. Their text may hold a signature, and is never shown."""

import contextlib
import re
from collections.abc import Iterator

from obstore.exceptions import BaseError

from lorafleet_adapters.refusal import Reason, Refusal, invalid
from lorafleet_adapters.sources import files, revisions
from lorafleet_adapters.sources.buckets.clients import BucketPath
from lorafleet_adapters.sources.buckets.providers import PROVIDERS, unusable_google_login
from lorafleet_adapters.sources.network import transport

_METADATA_SERVICE = "/latest/api/token|/latest/meta-data|/computeMetadata/|/identity/oauth2/token"
_TOKEN_SERVICE = "AssumeRoleWithWebIdentity|/oauth2/|/v1/credentials"
_WRONG_REGION = "redirect without LOCATION|AuthorizationHeaderMalformed|IllegalLocationConstraint"
_BAD_KEY = "ExpiredToken|InvalidToken|InvalidAccessKeyId|PublicAccessNotPermitted"
_PANICS = ("PanicException", "RustPanic")  # of a plain call and an awaited one; neither is exported


class WrongRegion(Refusal):
    """The bucket is in another region than the client was made for."""

    pass


class Unreachable(Refusal):
    """No answer came. The guard's proxy may know why."""


class Rejected(Refusal):
    """A status that may mean "denied" for an anonymous client: Azure gives 404, and others 400."""

    def __init__(self, status: int, refusal: Refusal) -> None:
        super().__init__(refusal.reason, refusal.message)
        self.status = status


@contextlib.contextmanager
def explained(place: BucketPath, building: bool = False) -> Iterator[None]:
    """Turns the block's obstore errors into refusals. Set `building` while making a client."""
    try:
        yield
    except (BaseError, FileNotFoundError, ValueError) as error:
        if building and (kind := re.search(r"unknown variant `(\w{1,60})`", str(error))):
            where = "the file in GOOGLE_APPLICATION_CREDENTIALS, or gcloud's login,"
            raise unusable_google_login(where, kind[1]) from None
        if building:
            message = f"the credentials or settings for {place} are malformed."
            remedy = f"Check {PROVIDERS[place.scheme].expected_keys}, and the endpoint."
            raise Refusal(Reason.SOURCE_FORBIDDEN, f"{message} {remedy}") from None
        raise _explain(error, place) from None
    except BaseException as error:
        if type(error).__name__ not in _PANICS:
            raise
        cause = "its client cannot use the endpoint, or the answer"
        raise transport.unavailable(str(place), cause) from None


def _explain(error: Exception, place: BucketPath) -> Refusal:
    text, where = str(error), str(place)
    expected = PROVIDERS[place.scheme].expected_keys
    remedy = f"Give {expected} in a Secret, or let the workload's identity in."
    found = re.search(r"status code: (\d{3})", text)
    status = int(found[1]) if found else 404 if isinstance(error, FileNotFoundError) else 0
    code = re.search(r"<Code>([A-Za-z.]{1,60})</Code>", text)
    if transport.is_transient(status):
        return transport.unavailable(where, transport.status_text(status))
    if re.search(_METADATA_SERVICE, text):
        message = f"{where} needs credentials, and this workload has no identity. {remedy}"
        return Refusal(Reason.SOURCE_FORBIDDEN, message)
    if re.search(_WRONG_REGION, text):
        message = f"{where} is in another region. Set AWS_REGION to the bucket's."
        return WrongRegion(Reason.SOURCE_NOT_FOUND, message)
    if status in (401, 403) or (status and re.search(f"{_BAD_KEY}|{_TOKEN_SERVICE}", text)):
        cause = code[1] if code else transport.status_text(status)
        return Refusal(Reason.SOURCE_FORBIDDEN, f"access to {where} is denied ({cause}). {remedy}")
    if status == 412:
        return revisions.changed(where)
    if status:
        return Rejected(status, transport.refusal_for(status, where, remedy))
    if re.search("MissingContentLength|MissingEtag", text):  # of what Google unpacks as it sends
        return files.gzipped(f"an object of {where} comes with no length or ETag, so it")
    if re.search("InvalidPath|EmptySegment|BadSegment", f"{type(error).__name__} {text}"):
        return invalid(f"{where} has a key with '//', '.' or '..' in its path. Remove that object.")
    return Unreachable(*transport.unavailable(where, transport.cause_of(error)).args)
