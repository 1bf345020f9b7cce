"""Gets a router's overview and prints it, once or whenever it changes."""

import asyncio
import contextlib
import json
import sys

from pydantic import ValidationError
from rich.console import Console

from lorafleet.status import tables
from lorafleet.status.connection import Router
from lorafleet_adapters.refusal import printable
from lorafleet_adapters.workers.threads import in_own_thread
from lorafleet_fleet.admin.overview import Overview
from lorafleet_fleet.serving.lifecycle import StartupError

_WATCH_SECONDS = 1.0


async def show(router: Router, name: str | None, watch: bool, as_json: bool) -> bool:
    """Prints the overview, of one adapter if `name` is given. With `watch`, it keeps doing so."""
    # A pipe has no width, and must get whole lines.
    console = Console(width=None if sys.stdout.isatty() else 10_000, highlight=False)

    def write(overview: Overview) -> None:
        if as_json:
            fields = overview.model_dump(by_alias=True, exclude_none=True)
            print(json.dumps(fields, indent=None if watch else 2), flush=True)
            return
        with console.capture() as capture:
            if watch:
                console.clear()
            console.print(*tables.render(overview), sep="\n")
        print("\n".join(line.rstrip() for line in capture.get().splitlines()), flush=True)

    first = await in_own_thread(lambda: _get_overview(router, name))
    last: Overview | str = first
    # A watch is meant to end by Ctrl-C, or by its reader leaving.
    with contextlib.suppress(asyncio.CancelledError, BrokenPipeError):
        write(first)
        while watch:
            await asyncio.sleep(_WATCH_SECONDS)
            try:
                overview = await in_own_thread(lambda: _get_overview(router, name))
            except StartupError as error:  # a router may be restarting
                if last != (last := str(error)):
                    print(f"lorafleet: {error}", file=sys.stderr)
            else:
                if last != (last := overview):
                    write(overview)
    return True


def _get_overview(router: Router, name: str | None) -> Overview:
    status, data = router({"name": name} if name else {})
    with contextlib.suppress(ValidationError):
        return Overview.model_validate_json(data, extra="ignore")
    try:
        body = json.loads(data)
        if status == 401:
            problem = "the router wants its admin token. Give --admin-token-file or --namespace."
        else:
            problem = body["error"]["message"]
    except (ValueError, KeyError, TypeError):
        problem = f"the answer, of status {status}, is not a lorafleet router's."
    raise StartupError(printable(problem))
