"""What goes into the engine and what comes out. Plain data, which crosses between processes."""

from dataclasses import dataclass, field

from lorafleet_adapters.refusal import Refusal


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    seed: int | None = None
    stop_tokens: frozenset[int] = frozenset()
    logprobs: int | None = None  # how many alternatives to report beside the chosen token


@dataclass(frozen=True, kw_only=True)
class Request:
    id: int
    prompt: list[int]
    sampling: Sampling
    adapter: str | None = None  # a digest
    urgent: bool = False  # a probe, which must not wait behind a queue


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float | None = None
    alternatives: list[tuple[int, float]] = field(default_factory=list)


@dataclass(frozen=True)
class Output:
    request: int
    token: Token
    finish_reason: str | None = None
    cached_tokens: int = 0


@dataclass(frozen=True)
class Failure:
    request: int
    error: "Refusal | EngineError"


@dataclass(frozen=True)
class Stats:
    kernels: str
    running: int
    waiting: int
    kv_blocks_used: int
    adapters_in_memory: int
    adapter_bytes_used: int
    adapter_bytes: int


class EngineError(Exception):
    """The engine could not finish a request that was valid."""


class InvalidRequest(ValueError):
    def __init__(self, parameter: str, message: str) -> None:
        super().__init__(message)
        self.parameter = parameter


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    max_model_len: int
    resized: dict[str, int | None] = field(default_factory=dict)  # vocabularies, by digest

    def check(self, prompt: list[int], sampling: Sampling, adapter: str | None) -> None:
        """Raises for a request that could break a step, before it reaches the scheduler."""
        vocab_size = self.resized.get(adapter or "") or self.vocab_size
        if not prompt:
            raise InvalidRequest("prompt", "The prompt has no tokens.")
        for token in prompt:
            if type(token) is not int or not 0 <= token < vocab_size:
                message = f"Token id {token!r} is outside the vocabulary of {vocab_size}."
                raise InvalidRequest("prompt", message)
        context = f"This model's maximum context length is {self.max_model_len} tokens"
        if len(prompt) >= self.max_model_len:
            raise InvalidRequest("prompt", f"{context}, and the prompt alone has {len(prompt)}.")
        if not 0 < sampling.max_tokens <= self.max_model_len - len(prompt):
            raise InvalidRequest(
                "max_tokens",
                f"{context} and the prompt has {len(prompt)}, so max_tokens must be from 1 to "
                f"{self.max_model_len - len(prompt)}, not {sampling.max_tokens}.",
            )
        for name, valid, expected in (
            ("temperature", 0 <= sampling.temperature < 1e30, "0 or more, and finite"),
            ("top_p", 0 < sampling.top_p <= 1, "above 0, and at most 1"),
            ("top_k", sampling.top_k >= 0, "0 or more"),
            (
                "logprobs",
                0 <= (sampling.logprobs or 0) <= min(vocab_size, self.vocab_size),
                "within the vocabulary",
            ),
        ):
            if not valid:
                message = f"{name} must be {expected}, not {getattr(sampling, name)}."
                raise InvalidRequest(name, message)
