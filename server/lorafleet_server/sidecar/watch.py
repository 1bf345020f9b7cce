"""Waits for vLLM, and notices when it dies, starts again or loses an adapter."""

import asyncio
import itertools
import logging
import shutil
from pathlib import Path

from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.refusal import Refusal
from lorafleet_fleet.web import StartupError
from lorafleet_server.api.holdings import Holdings
from lorafleet_server.sidecar.client import Gone, Rejected, VllmClient
from lorafleet_server.sidecar.loader import VllmLoader
from lorafleet_server.sidecar.survey import survey

log = logging.getLogger(__name__)

_HEALTH_SECONDS = 0.25
# vLLM's list may be long. A request for what it has lost does not wait for the next look.
_CHECKS_TO_A_LOOK = 20


async def meet(vllm: VllmClient, folder: Path, revision: str | None) -> BaseDescription:
    """Waits however long vLLM takes, and clears away what an earlier sidecar has left."""
    log.info("Waiting for vLLM at %s.", vllm.url)
    while True:
        try:
            await vllm.check_health()
            base = await survey(vllm, folder, revision)
            for name, card in (await vllm.models()).items():
                if card.is_adapter and Path(card.root).parent == folder:
                    await vllm.unload(name)
        except Gone:
            await asyncio.sleep(_HEALTH_SECONDS)
        else:
            shutil.rmtree(folder, ignore_errors=True)
            return base


async def watch(
    vllm: VllmClient, loader: VllmLoader, holdings: Holdings, folder: Path, revision: str | None
) -> None:
    """Raises if vLLM comes back as another, so that the pod starts afresh."""
    for count in itertools.count():
        try:
            await vllm.check_health()
            if not loader.is_up or count % _CHECKS_TO_A_LOOK == 0:
                if not await loader.look():
                    if await survey(vllm, folder, revision) != holdings.base:
                        raise StartupError("vLLM has started again with another base or limits.")
                    await loader.begin()
                    log.info("vLLM has started again, and gets its adapters back.")
                loader.is_up = True
                await _restore(loader, holdings)
        except (Gone, Rejected) as error:
            if loader.is_up:
                log.warning("vLLM is NOT ready: %s", error)
            loader.is_up = False
        await asyncio.sleep(_HEALTH_SECONDS)


async def _restore(loader: VllmLoader, holdings: Holdings) -> None:
    for digest in filter(holdings.offers, loader.lacking()):
        try:
            with holdings.answering(digest):
                await loader.ensure(digest)
        except Refusal as refusal:
            give_up(holdings, digest, refusal)


def give_up(holdings: Holdings, digest: str, refusal: Refusal) -> None:
    """The operator then pins it afresh, and reports it if that fails too."""
    log.error("%s could NOT be loaded again. %s", digest, refusal)
    holdings.give_up(digest)
