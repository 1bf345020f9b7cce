"""Waits for vLLM, and notices when it dies, starts again or loses an adapter."""

import asyncio
import contextlib
import itertools
import logging
import shutil
from pathlib import Path

from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.refusal import Refusal
from lorafleet_fleet.serving.lifecycle import StartupError, first_to_end
from lorafleet_server.api.adapters.manager import AdapterManager
from lorafleet_server.sidecar.client import VllmClient, VllmError, VllmUnavailable
from lorafleet_server.sidecar.discovery import discover
from lorafleet_server.sidecar.loader import VllmLoader

log = logging.getLogger(__name__)

_HEALTH_SECONDS = 0.25
# vLLM's list may be long. A request for what it has lost refreshes it at once.
_CHECKS_PER_REFRESH = 20
_FAILURES_TO_DISCONNECT = 3
_CHANGED = "vLLM has started again with another base or limits."


async def wait_for_vllm(vllm: VllmClient, folder: Path, revision: str | None) -> BaseDescription:
    """Waits however long vLLM takes, describes its base, and clears an earlier sidecar's files."""
    logged = None
    while True:
        try:
            await vllm.check_health()
            base = await discover(vllm, folder, revision)
            for name, card in (await vllm.models()).items():
                if card.is_adapter and Path(card.root).parent == folder:
                    await vllm.unload(name)
        except VllmUnavailable as error:
            if str(error) != logged:
                logged = str(error)
                log.info("Waiting for vLLM at %s: %s", vllm.url, logged)
            await asyncio.sleep(_HEALTH_SECONDS)
        else:
            shutil.rmtree(folder, ignore_errors=True)
            return base


async def monitor(
    vllm: VllmClient,
    loader: VllmLoader,
    adapters: AdapterManager,
    folder: Path,
    revision: str | None,
) -> None:
    """Keeps vLLM's adapters loaded. Raises if its base or limits change, to restart the pod."""
    await first_to_end(
        _check_health(vllm, loader), _keep_loaded(vllm, loader, adapters, folder, revision)
    )


async def _check_health(vllm: VllmClient, loader: VllmLoader) -> None:
    failures = 0
    while True:
        await asyncio.sleep(_HEALTH_SECONDS)
        try:
            await vllm.check_health()
            failures = 0
        except VllmUnavailable as error:
            if loader.is_up:
                log.warning("vLLM is NOT ready: %s", error)
            # `_keep_loaded` may have found it healthy in between, and let requests in.
            failures = 1 if loader.is_up else failures + 1
            loader.is_up = False
            # On SIGTERM vLLM stops its engine, and then waits for ever on the requests it had.
            if failures == _FAILURES_TO_DISCONNECT:
                await vllm.disconnect()


async def _keep_loaded(
    vllm: VllmClient,
    loader: VllmLoader,
    adapters: AdapterManager,
    folder: Path,
    revision: str | None,
) -> None:
    for count in itertools.count():
        await asyncio.sleep(_HEALTH_SECONDS)
        if loader.is_up and count % _CHECKS_PER_REFRESH:
            continue
        with contextlib.suppress(VllmUnavailable, VllmError):  # try again at the next check
            await vllm.check_health()
            if not await loader.refresh():
                if await discover(vllm, folder, revision) != adapters.base:
                    raise StartupError(_CHANGED)
                await loader.begin()
                if loader.max_model_len != adapters.summary.max_model_len:
                    raise StartupError(_CHANGED)
                log.info("vLLM has started again, and gets its adapters back.")
            loader.is_up = True
            await _restore(loader, adapters)


async def _restore(loader: VllmLoader, adapters: AdapterManager) -> None:
    for digest in filter(adapters.offers, loader.missing()):
        try:
            with adapters.in_use(digest):
                await loader.ensure(digest)
        except Refusal as refusal:
            discard_unloadable(adapters, digest, refusal)


def discard_unloadable(adapters: AdapterManager, digest: str, refusal: Refusal) -> None:
    """Drops an adapter that could not be reloaded. The operator then pins it afresh."""
    log.error("%s could NOT be loaded again. %s", digest, refusal)
    adapters.discard(digest)
