"""The process that opens untrusted files: one job per line of JSON, with capped memory."""

import contextlib
import dataclasses
import json
import resource
import sys
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from lorafleet_adapters import artifact
from lorafleet_adapters.base import BaseDescription, VllmLimits
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources.files import weights_in
from lorafleet_adapters.validation.stored import NeedsSource, Stored
from lorafleet_adapters.validation.validate import validate
from lorafleet_adapters.workers.process import end_with_parent

_SPARE_BYTES = 4 << 30  # with room for torch, which a pickle brings in


def run(job: dict[str, Any]) -> dict[str, Any]:
    folder, limits = Path(job["folder"]), job["base"].get("vllm")
    base = BaseDescription(**job["base"] | {"vllm": limits and VllmLimits(**limits)})
    stored = job.get("stored") and Stored(**job["stored"] | {"path": Path(job["stored"]["path"])})
    try:
        weights = stored.path if stored else weights_in(folder)
        _cap_memory(_SPARE_BYTES + 4 * weights.stat().st_size)
        contents, summary = validate(folder, base, stored)
    except NeedsSource:
        return {"needs_source": True}
    except PermissionError as error:
        raise Refusal(Reason.SOURCE_FORBIDDEN, f"the adapter may not be read: {error}") from error
    except OSError as error:
        raise Refusal(Reason.SOURCE_UNAVAILABLE, f"reading the adapter failed: {error}") from error
    try:
        artifact.write(contents, Path(job["output"]))
    except (OSError, SafetensorError) as error:
        message = f"the artifact could not be stored: {error}"
        raise Refusal(Reason.LOAD_FAILED, message, retry=True) from error
    return dataclasses.asdict(summary)


def _cap_memory(limit: int) -> None:
    with contextlib.suppress(ValueError):  # the hard limit is lower already
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))


def main() -> None:
    end_with_parent()
    replies, sys.stdout = sys.stdout, sys.stderr  # libraries may print
    for line in sys.stdin:
        try:
            reply = run(json.loads(line))
        except Refusal as refusal:
            reply = {"reason": refusal.reason, "message": refusal.message, "retry": refusal.retry}
        except MemoryError:
            reply = {"reason": Reason.TOO_LARGE, "message": "reading it took too much memory."}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
