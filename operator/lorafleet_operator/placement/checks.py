"""Asks a pod an adapter's `spec.checks`, by digest, before its name leads there."""

from collections.abc import Sequence
from typing import Any

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.validation import patterns
from lorafleet_fleet.admin.client import AdminClient
from lorafleet_fleet.resource import Check

_REGEX_SECONDS = 0.1  # it runs on the operator's loop


async def run(admin: AdminClient, url: str, digest: str, checks: Sequence[Check]) -> bool:
    """True, or a `Refusal`."""
    for number, check in enumerate(checks):
        body: dict[str, Any] = {"model": digest, "max_tokens": check.max_tokens, "temperature": 0}
        body |= check.model_dump(include={"prompt", "messages"}, exclude_none=True)
        try:
            answer = await admin.generate(url, digest, body)
            if patterns.compiled(check.matches).search(answer, timeout=_REGEX_SECONDS):
                continue
            problem = f"answered {answer!r}, which does not match {check.matches!r}"
        except patterns.ERRORS as error:
            problem = f"has a pattern that cannot be used ({error})"
        except Refusal as refusal:
            if refusal.retry:
                raise
            problem = f"could not be asked: {refusal.message}"
        message = f"spec.checks[{number}] {problem}. Correct the adapter or the check."
        raise Refusal(Reason.CHECK_FAILED, message)
    return True
