"""From a job to its choices: tokenised, with the model's defaults, and refused whole if at all."""

import asyncio
import dataclasses
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from lorafleet_server.engine.request import InvalidRequest, Limits, Sampling
from lorafleet_server.text.choices import Choice
from lorafleet_server.text.guide import Guide
from lorafleet_server.text.job import Chat, Job
from lorafleet_server.text.sizes import check_choices
from lorafleet_server.text.tokenizer import Tokenizer

_MOST_SCORES = 1 << 21  # log-probabilities of prompts in one reply, at some 70 bytes each
_MOST_STOPS, _LONGEST_STOP, _MOST_TOKEN_IDS = 64, 256, 1024
# What the model's generation config may set, and the value if it does not.
_DEFAULTS = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
# Threads of their own, so that no plain request waits behind schemas that are slow to compile.
_grammar_threads = ThreadPoolExecutor(4, "grammar")


async def prepare(
    job: Job, tokenizer: Tokenizer, adapter: str | None, limits: Limits, first_index: int = 0
) -> list[Choice]:
    threads = _grammar_threads if job.constraint else None
    return await asyncio.get_running_loop().run_in_executor(
        threads, _choices, job, tokenizer, adapter, limits, first_index
    )


def _choices(
    job: Job, tokenizer: Tokenizer, adapter: str | None, limits: Limits, first_index: int
) -> list[Choice]:
    _check(job)
    limits.check_tokens("stop_token_ids", job.stop_token_ids, adapter)
    guide = job.constraint and Guide.compile(job.constraint, tokenizer, limits.vocabulary(adapter))
    mask = guide.mask() if guide else None
    choices: list[Choice] = []
    scores = 0
    for given in job.prompts:
        prompt = tokenizer.encode_prompt(given, job.add_special_tokens, limits.max_model_len)
        sampling = _sampling(job, tokenizer, limits.max_model_len - len(prompt), mask)
        limits.check(prompt, sampling, adapter, job.max_tokens_name)
        if job.min_tokens and len(sampling.stop_tokens) >= limits.vocabulary(adapter):
            raise InvalidRequest("stop_token_ids", "stop_token_ids leaves min_tokens no token.")
        if job.prompt_logprobs is not None:
            scores += len(prompt) * job.n * (job.prompt_logprobs + 1)
            if scores > _MOST_SCORES:
                message = f"A reply may hold {_MOST_SCORES:,} log-probabilities of prompts"
                raise InvalidRequest("prompt_logprobs", f"{message}. Send fewer at a time.")
        begins_a_turn = isinstance(given, Chat) and not given.continue_final_message
        for number in range(job.n):
            index = first_index + len(choices)
            own = _for_sibling(sampling, number) if number else sampling
            its_guide = guide.copy() if guide else None
            choices.append(
                Choice(job, index, tokenizer, adapter, prompt, begins_a_turn, own, its_guide)
            )
    return choices


def _check(job: Job) -> None:
    check_choices(job.n, len(job.prompts))
    stops_fit = len(job.stop) <= _MOST_STOPS and all(0 < len(s) <= _LONGEST_STOP for s in job.stop)
    for name, valid, expected in (
        ("stop", stops_fit, f"be at most {_MOST_STOPS} texts of 1 to {_LONGEST_STOP} characters"),
        *(
            (name, len(getattr(job, name)) <= _MOST_TOKEN_IDS, f"have at most {_MOST_TOKEN_IDS}")
            for name in ("stop_token_ids", "logit_bias")
        ),
        *(  # a constraint decides where its answer ends
            (name, not (job.constraint and getattr(job, name)), "not be set with a constraint")
            for name in ("min_tokens", "ignore_eos")
        ),
    ):
        if not valid:
            raise InvalidRequest(name, f"{name} must {expected}.")


def _sampling(job: Job, tokenizer: Tokenizer, room: int, mask: bytes | None) -> Sampling:
    chosen: dict[str, Any] = {}
    for name, fallback in _DEFAULTS.items():
        values = (getattr(job, name), tokenizer.defaults.get(name), fallback)
        chosen[name] = next(value for value in values if value is not None)
    chosen["top_k"] = 0 if chosen["top_k"] == -1 else int(chosen["top_k"])  # vLLM's word for all
    usual = job.default_max_tokens or tokenizer.defaults.get("max_new_tokens") or room
    max_tokens = min(room, max(usual, job.min_tokens)) if job.max_tokens is None else job.max_tokens
    if room == 0 and job.max_tokens is None:
        max_tokens = 1  # to be refused, since the caller wanted an answer
    ends = frozenset() if job.ignore_eos else tokenizer.stop_tokens
    return Sampling(
        **chosen,
        max_tokens=max_tokens,
        min_tokens=job.min_tokens,
        logit_bias=job.logit_bias,
        first_mask=mask,
        seed=job.seed,
        stop_tokens=ends.union(job.stop_token_ids),
        logprobs=job.logprobs,
        prompt_logprobs=job.prompt_logprobs,
        cache_salt=job.cache_salt,
    )


def _for_sibling(first: Sampling, number: int) -> Sampling:
    """A prompt's later choices take its log-probabilities from the first, and draw apart."""
    seed = None if first.seed is None else first.seed + (number << 64)
    scored = None if first.max_tokens else first.prompt_logprobs
    return dataclasses.replace(first, seed=seed, prompt_logprobs=scored)
