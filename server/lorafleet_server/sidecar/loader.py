"""Loads the pod's adapters into vLLM, and again after vLLM restarts.

vLLM knows an adapter by its digest alone, so its prefix cache never mixes two versions, and a
request for one that it has lost can only fail.
"""

import asyncio
import contextlib
import logging
import shutil
from collections import defaultdict
from pathlib import Path

from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.modules import kind
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.storage.store import is_intact
from lorafleet_fleet.admin.messages import Usage
from lorafleet_fleet.timescale import scaled
from lorafleet_server.sidecar import peft_folder
from lorafleet_server.sidecar.client import VllmClient, VllmError, VllmUnavailable
from lorafleet_server.sidecar.discovery import probe_prompt, random_adapter

log = logging.getLogger(__name__)

# An adapter of zeros, which answers for the base. On a CPU, vLLM gives a request with no adapter
# the one in its last slot. And a vLLM that does not list this one has started again.
BASE_ADAPTER = "lorafleet-base"
# A folder outlasts its adapter: vLLM may still read it for a cancelled request, and dies without.
_LINGER_SECONDS = 5.0


class VllmLoader:
    """The `Loader` for vLLM."""

    def __init__(self, vllm: VllmClient, folder: Path, base: BaseDescription) -> None:
        self.is_up = False  # vLLM is healthy, and has not restarted since `begin`
        self.max_model_len: int | None = None
        self._vllm = vllm
        self._folder = folder
        self._base = base
        self._artifacts: dict[str, Path] = {}  # of all that vLLM should hold
        self._loaded: set[str] = set()  # loaded and probed, and not seen missing since
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._unloading: dict[str, asyncio.Task[None]] = {}

    async def add(self, digest: str, artifact: Path) -> None:
        if unloading := self._unloading.pop(digest, None):
            unloading.cancel()
        self._artifacts[digest] = artifact
        try:
            await self.ensure(digest)
        except VllmUnavailable as error:
            message = f"vLLM cannot take the adapter now: {error}."
            raise Refusal(Reason.LOAD_FAILED, message, retry=True) from error

    def remove(self, digest: str) -> None:
        self._artifacts.pop(digest, None)
        self._loaded.discard(digest)
        self._locks.pop(digest, None)
        if digest not in self._unloading:
            self._unloading[digest] = asyncio.create_task(self._unload(digest))

    def usage(self) -> Usage:
        return Usage(in_memory=set(self._loaded))  # vLLM does not tell which it has evicted

    async def ensure(self, digest: str | None) -> str:
        """Returns vLLM's name for a digest, or for the base, after loading it if need be."""
        if not self.is_up:
            raise VllmUnavailable("it is not ready")
        if digest is None:
            return BASE_ADAPTER
        async with self._locks[digest]:
            if digest not in self._loaded:
                await self._load(digest)
                self._loaded.add(digest)
        return digest

    async def begin(self) -> None:
        """Loads the base's adapter into a fresh vLLM. Its absence later shows a restart."""
        assert self._base.vllm
        first = next(m for m in self._base.paths if kind(m) == self._base.vllm.modules[0])
        peft_folder.write(
            self._folder / BASE_ADAPTER, random_adapter(self._base, [first], 0), self._base.paths
        )
        await self._vllm.load(BASE_ADAPTER, self._folder / BASE_ADAPTER)
        self.max_model_len = next(iter((await self._vllm.models()).values())).max_model_len
        self._loaded.clear()
        self.is_up = True

    async def refresh(self) -> bool:
        """Notes which adapters vLLM has lost. Returns False if it has restarted."""
        before = set(self._loaded)  # one that is loaded meanwhile may be missing from the list
        listed = await self._vllm.models()
        self._loaded -= before - listed.keys()
        if BASE_ADAPTER not in listed:
            self.is_up = False
        return BASE_ADAPTER in listed

    def missing(self) -> set[str]:
        """The digests that vLLM should hold and does not."""
        return self._artifacts.keys() - self._loaded

    async def _load(self, digest: str) -> None:
        folder = self._folder_of(digest)
        await asyncio.to_thread(self._write, digest, self._artifacts[digest], folder)
        try:
            await self._vllm.load(digest, folder)
            await self._vllm.probe(digest, probe_prompt(self._base))
        except VllmError as error:
            if not await self.refresh():
                raise VllmUnavailable("it has started again") from error
            # On a CPU, NaN that is left in a cache block spoils the next request to get it.
            with contextlib.suppress(VllmError):
                await self._vllm.probe(BASE_ADAPTER, probe_prompt(self._base))
            message = f"vLLM cannot generate a token through the adapter: {error}"
            raise Refusal(Reason.LOAD_FAILED, message, retry=error.status == 404) from error

    def _write(self, digest: str, artifact: Path, folder: Path) -> None:
        if not is_intact(artifact, digest):
            raise Refusal(Reason.LOAD_FAILED, "the pod's copy is damaged or gone.", retry=True)
        pairs = peft_folder.pairs_in(artifact, self._base)
        try:
            peft_folder.write(folder, pairs, self._base.paths)
        except OSError as error:
            message = f"cannot write the adapter for vLLM: {error}"
            raise Refusal(Reason.INSUFFICIENT_CAPACITY, message) from error

    async def _unload(self, digest: str) -> None:
        with contextlib.suppress(VllmUnavailable):
            await self._vllm.unload(digest)
        await asyncio.sleep(scaled(_LINGER_SECONDS))
        shutil.rmtree(self._folder_of(digest), ignore_errors=True)
        del self._unloading[digest]

    def _folder_of(self, digest: str) -> Path:
        return self._folder / digest.replace(":", "-")
