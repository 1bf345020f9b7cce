"""The engine: one loop owns the model, and each step serves every running request at once."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_server.engine.cache import budget
from lorafleet_server.engine.cache.blocks import BlockPool
from lorafleet_server.engine.execution.runner import Runner
from lorafleet_server.engine.request import (
    EngineError,
    Failure,
    Limits,
    Output,
    Request,
    Stats,
    Token,
)
from lorafleet_server.engine.scheduling.scheduler import Batch, Scheduler
from lorafleet_server.engine.scheduling.sequence import Sequence
from lorafleet_server.engine.settings import EngineSettings, usable_cores
from lorafleet_server.lora.residency import Residency
from lorafleet_server.models.interface import Model
from lorafleet_server.models.load import load_model
from lorafleet_server.models.spec import BaseFiles

log = logging.getLogger(__name__)


def load(base: BaseFiles, settings: EngineSettings, rank: int = 0) -> Model:
    """The base as the settings ask for it."""
    return load_model(
        base,
        device=settings.device,
        dtype=settings.dtype,
        model_impl=settings.model_impl,
        threads=settings.threads or usable_cores(),
        rank=rank,
        ranks=settings.tensor_parallel_size,
    )


class Engine:
    """Not thread-safe. `on_loaded` is called from another thread when a step is worth trying."""

    def __init__(
        self,
        model: Model,
        settings: EngineSettings,
        on_loaded: Callable[[], None] = lambda: None,
        *,
        sizes: budget.Budget | None = None,
        residency: Callable[[Model, int, int, Callable[[], None]], Residency] = Residency,
    ) -> None:
        self.model = model
        self.budget = sizes = sizes or budget.plan(model, settings)
        self.limits = Limits(model.spec.vocab_size, sizes.max_model_len)
        slots = settings.max_num_seqs + 1  # one is for a probe
        self.adapters = residency(model, sizes.adapter_bytes, slots, on_loaded)
        self.scheduler = Scheduler(
            BlockPool(sizes.kv_blocks),
            self.adapters,
            settings.max_num_seqs,
            sizes.step_tokens,
            model.regime,
        )
        self.runner = Runner(model, self.adapters, sizes, settings)

    def submit(self, request: Request) -> None:
        self.limits.check(request.prompt, request.sampling, request.adapter)
        self.scheduler.add(request)

    def abort(self, request_id: int) -> None:
        if sequence := self.scheduler.sequences.get(request_id):
            self.scheduler.finish(sequence)

    def pause(self, request_ids: list[int]) -> None:
        for sequence in filter(None, map(self.scheduler.sequences.get, request_ids)):
            self.scheduler.park(sequence)

    def resume(self, request_ids: list[int]) -> None:
        for sequence in filter(None, map(self.scheduler.sequences.get, request_ids)):
            self.scheduler.unpark(sequence)

    def allow(self, request_id: int, mask: bytes) -> None:
        """The mask for a request's next token. Any thread may call this, even during a step."""
        if sequence := self.scheduler.sequences.get(request_id):
            sequence.mask = mask

    def add_adapter(
        self, digest: str, artifact: Path, vocab_size: int | None, verified: bool = False
    ) -> None:
        """Its first request brings it into memory. `vocab_size` is that of its header."""
        self.limits.resized[digest] = vocab_size
        self.adapters.add(digest, artifact, verified)

    def remove_adapter(self, digest: str) -> None:
        users = (s for s in self.scheduler.sequences.values() if s.request.adapter == digest)
        self.scheduler.fail(users, Refusal(Reason.LOAD_FAILED, f"{digest} was unloaded."))
        self.adapters.remove(digest)
        self.limits.resized.pop(digest, None)

    def step(self) -> list[Output | Failure]:
        batch = self.scheduler.next_batch()
        try:
            tokens = self._run(batch) if batch else {}
        except torch.OutOfMemoryError as error:  # any other fault ends the pod, to be restarted
            log.exception("A step of %d requests ran out of memory", len(batch))
            self.scheduler.fail(batch, EngineError(str(error)))
            batch, tokens = {}, {}
        return [*self.scheduler.record(batch, tokens), *self.scheduler.take_failures()]

    def stats(self) -> Stats:
        return Stats(
            kernels=self.model.kernels.name,
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            preemptions=self.scheduler.preemptions,
            cold_starts=self.adapters.cold_starts,
            evictions=self.adapters.evictions,
            kv_blocks=self.budget.kv_blocks,
            kv_blocks_used=self.budget.kv_blocks - self.scheduler.blocks.free,
            adapters_in_memory=len(self.adapters.residents),
            adapter_bytes_used=self.adapters.used_bytes,
            adapter_bytes=self.budget.adapter_bytes,
        )

    def _run(self, batch: Batch) -> dict[Sequence, Token | None]:
        return self.runner.run(batch)
