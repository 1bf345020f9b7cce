"""From a job to its choices: tokenised, with the model's defaults, and refused whole if at all."""

import asyncio
from array import array
from dataclasses import replace

from lorafleet_adapters.workers.threads import fork_safe_executor
from lorafleet_server.engine.request import InvalidRequest, Limits, Sampling
from lorafleet_server.text import limits as sizes
from lorafleet_server.text.choices import Choice
from lorafleet_server.text.job import Chat, Job
from lorafleet_server.text.sampling import Defaults, defaults_of
from lorafleet_server.text.structured.guide import Guide
from lorafleet_server.text.tokenization.tokenizer import Tokenizer

_MOST_STOPS, _LONGEST_STOP, _MOST_TOKEN_IDS = 64, 256, 1024
# Threads of their own, so that no plain request waits behind schemas that are slow to compile.
_grammar_threads = fork_safe_executor(4, "grammar")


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
    defaults = defaults_of(tokenizer, limits.vocabulary(adapter))
    plans = _planned(job, tokenizer, adapter, limits, defaults)
    guide = job.constraint and Guide.compile(job.constraint, tokenizer, limits.vocabulary(adapter))
    mask = guide.mask() if guide else None
    job, choices = defaults.with_stops(job), list[Choice]()
    for given, (tokens, sampling) in zip(job.prompts, plans, strict=True):
        prompt, sampling = tokens.tolist(), replace(sampling, first_mask=mask)
        begins_a_turn = isinstance(given, Chat) and not given.continue_final_message
        for number in range(job.n):
            index = first_index + len(choices)
            own = _for_sibling(sampling, number) if number else sampling
            its_guide = guide.copy() if guide else None
            choices.append(
                Choice(job, index, tokenizer, adapter, prompt, begins_a_turn, own, its_guide)
            )
    return choices


def _planned(
    job: Job, tokenizer: Tokenizer, adapter: str | None, limits: Limits, defaults: Defaults
) -> list[tuple["array[int]", Sampling]]:
    """Each prompt's tokens and rules. The tokens are packed while all may yet be refused."""
    shared = defaults.sampling_for(job)
    if job.min_tokens and len(shared.stop_tokens) >= limits.vocabulary(adapter):
        raise InvalidRequest("stop_token_ids", "stop_token_ids leaves min_tokens no token.")
    plans, tokens, echoed, scores = [], 0, 0, 0
    for given in job.prompts:
        prompt = tokenizer.encode_prompt(given, job.add_special_tokens, limits.max_model_len)
        room = limits.max_model_len - len(prompt)
        sampling = replace(shared, max_tokens=_max_tokens(job, defaults, len(prompt), room))
        may_be_empty = isinstance(given, Chat) or job.echo or job.prompt_logprobs is not None
        limits.check(prompt, sampling, adapter, job.max_tokens_name, may_be_empty)
        sizes.check_prompt_tokens(tokens := tokens + job.n * len(prompt))
        if job.echo:
            spell = tokenizer.vocabulary.token_bytes
            length = len(given) if isinstance(given, str) else sizes.decoded_length(prompt, spell)
            sizes.check_echo(echoed := echoed + job.n * length)
        if job.prompt_logprobs is not None:
            sizes.check_scores(scores := tokens * (job.prompt_logprobs + 1))
        plans.append((array("i", prompt), sampling))
    if job.max_tokens is None:  # a length that nobody asked for gives way to the limits
        share = sizes.room_in_reply(job.logprobs, scores) // (job.n * len(plans) or 1)
        most = max(share, shared.min_tokens, 1)
        plans = [(ids, replace(own, max_tokens=min(own.max_tokens, most))) for ids, own in plans]
    generated = job.n * sum(sampling.max_tokens for _, sampling in plans)
    sizes.check_reply(generated, job.logprobs, scores, job.max_tokens_name)
    return plans


def _check(job: Job) -> None:
    sizes.check_choices(job.n, len(job.prompts))
    sizes.check_constraint(job.constraint)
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


def _max_tokens(job: Job, defaults: Defaults, prompt_tokens: int, room: int) -> int:
    if job.max_tokens is not None:
        return job.max_tokens
    usual = min(job.default_max_tokens or room, defaults.max_tokens(prompt_tokens) or room)
    # With no room it is still 1, to be refused, since the caller wanted an answer.
    return max(1, min(room, max(usual, job.min_tokens or 0)))


def _for_sibling(first: Sampling, number: int) -> Sampling:
    """A prompt's later choices take its log-probabilities from the first, and draw apart."""
    seed = None if first.seed is None else first.seed + (number << 64)
    return replace(first, seed=seed, prompt_logprobs=None)
