"""Learns what vLLM serves, and what it does with an adapter, by asking and by trying.

vLLM loads LoRA for a module that it will never apply, and which those are depends on its release,
its flags and the architecture. So each kind of module is tried, and counts if the answer moves.
"""

import asyncio
import dataclasses
import hashlib
import itertools
import json
import logging
import os
import re
import shutil
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from lorafleet_adapters.base import BaseDescription, VllmLimits
from lorafleet_adapters.modules import kind
from lorafleet_fleet import pool_record
from lorafleet_fleet.serving.lifecycle import StartupError
from lorafleet_server.sidecar import peft_folder
from lorafleet_server.sidecar.client import VllmClient, VllmError
from lorafleet_server.sidecar.peft_folder import Pairs

log = logging.getLogger(__name__)

_IMPOSSIBLE_RANK = 1 << 20
_MOVED = 1e-3  # of a log-probability; what is ignored leaves it the same to the last bit
_ARGUMENTS = "LORAFLEET_VLLM_ARGS"
_ANSWER_FLAGS = (  # with those whose names begin so
    *("--chat-template", "--default-chat-template-kwargs", "--tokenizer"),
    *("--generation-config", "--override-generation-config", "--hf-overrides"),
)
_NEEDS = (
    "It needs --enable-lora, VLLM_ALLOW_RUNTIME_LORA_UPDATING=True and no --api-key, and must see "
    "--adapter-dir at the same path."
)


async def discover(vllm: VllmClient, folder: Path, revision: str | None) -> BaseDescription:
    """Describes vLLM's base, with the ranks and modules it supports. vLLM must see `folder`."""
    try:
        served_name, card = next(iter((await vllm.models()).items()))
        max_rank = await _max_rank(vllm, folder)
    except VllmError as error:
        raise StartupError(f"vLLM answered {error.status}: {error}. {_NEEDS}") from error
    base = await _describe(card.root, served_name, pool_record.pinned(card.root, revision))
    kinds: dict[str, list[str]] = {}
    for module in base.linears:
        kinds.setdefault(kind(module), []).append(module)
    applied = [name for name, found in kinds.items() if await _applies(vllm, folder, base, found)]
    if not applied:
        raise StartupError(f"vLLM applies LoRA on no module of {base.name}. Its log may say why.")
    log.info("vLLM applies ranks up to %d on %s.", max_rank, ", ".join(applied))
    identity = base.identity | _identity_of_flags()
    return dataclasses.replace(base, vllm=VllmLimits(max_rank, applied), identity=identity)


def flags_that_change_answers(arguments: Sequence[str]) -> dict[str, str]:
    """The last value of each of vLLM's flags that changes answers, however it is spelled."""
    found = {}
    for word, following in itertools.pairwise([*arguments, ""]):
        flag, equals, value = word.partition("=")
        if (flag := flag.replace("_", "-")).startswith(_ANSWER_FLAGS):
            found[flag] = value if equals else following
    return found


def _identity_of_flags() -> dict[str, str]:
    """A digest of those flags. The chart passes them on, since vLLM does not report them."""
    if not (given := os.environ.get(_ARGUMENTS)):
        return {}
    try:
        flags = flags_that_change_answers(TypeAdapter(list[str]).validate_json(given))
    except ValueError:
        raise StartupError(f"{_ARGUMENTS} must be a JSON list of strings.") from None
    digest = hashlib.sha256(json.dumps(flags, sort_keys=True).encode())
    return {"vLLM flags": digest.hexdigest()[:16]}


def probe_prompt(base: BaseDescription) -> list[int]:
    """A prompt of several ordinary tokens. With one, a change to queries or keys would not show."""
    return [base.tokenizer_size * tenths // 10 for tenths in range(1, 9)]


def random_adapter(base: BaseDescription, modules: Sequence[str], strength: float) -> Pairs:
    """An adapter of rank 1. At a strength of 1, it adds about as much as each module gives."""
    random, pairs = np.random.default_rng(0), {}
    for module in modules:
        outputs, inputs = base.linears[module]
        a = random.standard_normal((1, inputs), np.float32)
        b = random.standard_normal((outputs, 1), np.float32) * strength
        pairs[module] = (a / inputs**0.5, b)
    return pairs


async def _describe(name: str, served_name: str, revision: str | None) -> BaseDescription:
    command = ["-m", f"{__package__}.architecture", name, served_name, *filter(None, [revision])]
    process = await asyncio.create_subprocess_exec(
        sys.executable, *command, stdout=asyncio.subprocess.PIPE
    )
    try:
        output, _ = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    ended = {"error": f"its process ended with {process.returncode}."}
    reply: dict[str, Any] = ended if process.returncode else json.loads(output)
    if "error" in reply:
        raise StartupError(f"cannot describe {name}: {reply['error']}")
    return BaseDescription(**reply)


async def _max_rank(vllm: VllmClient, folder: Path) -> int:
    """vLLM's highest rank, which it tells only when it refuses a higher one."""
    trial = folder / f"trial-{uuid.uuid4().hex}"
    try:
        peft_folder.write(trial, {}, {}, _IMPOSSIBLE_RANK)
        await vllm.load(trial.name, trial)
    except VllmError as error:
        if found := re.search(r"max_lora_rank (\d+)", str(error)):
            return int(found[1])
        raise
    finally:
        shutil.rmtree(trial, ignore_errors=True)
    raise StartupError(f"{vllm.url} loads an adapter that has no weights, which vLLM does not.")


async def _applies(
    vllm: VllmClient, folder: Path, base: BaseDescription, modules: Sequence[str]
) -> bool:
    async def answer(strength: float) -> list[float]:
        trial = folder / f"trial-{uuid.uuid4().hex}"
        peft_folder.write(trial, random_adapter(base, modules, strength), base.paths)
        try:
            await vllm.load(trial.name, trial)
            return await vllm.probe(trial.name, probe_prompt(base))
        finally:
            await vllm.unload(trial.name)
            shutil.rmtree(trial)

    try:
        moves = [abs(x - y) for x, y in zip(await answer(0), await answer(1), strict=False)]
    except VllmError as error:
        log.info("vLLM refuses LoRA on %s: %.300s", kind(modules[0]), error)
        return False
    if max(moves) <= _MOVED:
        log.info("vLLM ignores LoRA on %s.", kind(modules[0]))
    return max(moves) > _MOVED
