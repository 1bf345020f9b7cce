"""The pickers for a GPU. Neither reads a value on the host, so neither waits for the step.

The Triton kernel is one launch. Its plain twin in torch checks it, and stands in if it fails.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from lorafleet_kernels.download import Fence, download
from lorafleet_kernels.selftest import KernelMismatch
from lorafleet_kernels.transfer import upload
from lorafleet_server.engine.request import SamplingParams


class Picks(Protocol):
    """A token for each row of logits."""

    @property
    def ids(self) -> Tensor:
        """On the device, at once. Even a row that is not finite has one that its adapter knows."""

    def read(self) -> Sequence[int | None]:
        """On the host, after a later `Fence`. A row that is not finite has None."""


# It takes fp32 logits, each row's parameters, and each row's draw from [0, 1).
# With top-k or top-p a draw goes through the tokens from the likeliest down, and otherwise by id.
# Among equals, top-k keeps all and top-p the last ids, as transformers does if its sort is stable.
Picker = Callable[[Tensor, Sequence[SamplingParams], Sequence[float]], Picks]

GREEDY_BELOW = 1e-5
_LIKELIEST = 2.0**40  # its weight, which leaves room to sum a vocabulary of 8 million
_CHECKED_VOCABULARY = 9001  # more than one of the kernel's tiles, and aligned to nothing


class _DevicePicks:
    """Takes [2, rows]: each row's token, and whether its logits are finite."""

    def __init__(self, picked: Tensor) -> None:
        self.ids = picked[0]
        self._on_host = download(picked)

    def read(self) -> list[int | None]:
        ids, finite = self._on_host.tolist()
        return [token if ok else None for token, ok in zip(ids, finite, strict=True)]


def is_filtered(sampling: SamplingParams) -> bool:
    """Whether top-k or top-p applies."""
    return sampling.top_k > 0 or sampling.top_p < 1


def pick_by_pivot(
    logits: Tensor, params: Sequence[SamplingParams], draws: Sequence[float]
) -> Picks:
    """The `Picker` that runs the Triton kernel."""
    from lorafleet_kernels.triton.sampling import pick  # Triton exists only on Linux

    settings = _settings(params, draws, logits.shape[1])
    return _DevicePicks(pick(logits, upload(settings, logits.device, torch.float32)))


def pick_by_sort(logits: Tensor, params: Sequence[SamplingParams], draws: Sequence[float]) -> Picks:
    """The `Picker` in plain torch, which sorts the rows that have top-k or top-p."""
    peaks, chosen = logits.max(dim=1)  # which takes NaN for the largest
    random_rows = [i for i, sampling in enumerate(params) if sampling.temperature >= GREEDY_BELOW]
    settings = _settings(params, draws, logits.shape[1])
    for filtered in (False, True):
        if some := [i for i in random_rows if is_filtered(params[i]) == filtered]:
            rows = upload(some, logits.device, torch.int64)
            own = upload([settings[i] for i in some], logits.device, torch.float64)
            chosen.index_copy_(0, rows, _draw(logits[rows], peaks[rows, None], own, filtered))
    is_finite = peaks.isfinite().long()
    return _DevicePicks(torch.stack([chosen * is_finite, is_finite]))


def check_picker(pick: Picker, device: torch.device) -> None:
    """Raises unless it picks as `pick_by_sort` does, with ties, banned tokens and NaN."""
    filters = ((0, 1, 0), (0, 1, 0.02), (40, 1, 0), (0, 0.6, 0), (90, 0.9, 0.05))
    params = [
        SamplingParams(max_tokens=1, temperature=heat, top_k=top_k, top_p=top_p, min_p=min_p)
        for heat, (top_k, top_p, min_p) in [*itertools.product([0.8], filters), (0, filters[0])]
    ]
    params.append(params[3])
    noise = torch.randn(
        len(params), _CHECKED_VOCABULARY, generator=torch.Generator().manual_seed(0)
    )
    logits = (noise * 8).round() / 4
    logits[:, ::7], logits[-1, 9] = -torch.inf, torch.nan
    logits, draws = upload(logits, device), [0.95, 0.31, 0.999, 0.999, 0.6, 0.5, 0.5]
    ours, plain = (picker(logits, params, draws) for picker in (pick, pick_by_sort))
    Fence(device).wait()
    if ours.read() != plain.read():
        message = f"it picks {ours.read()} where a sort picks {plain.read()}"
        raise KernelMismatch(message)


def _settings(
    params: Sequence[SamplingParams], draws: Sequence[float], vocabulary: int
) -> list[tuple[float, int, float, float, float]]:
    return [
        (
            sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0,
            min(sampling.top_k or vocabulary, vocabulary) if is_filtered(sampling) else 0,
            sampling.top_p,
            sampling.min_p,
            draw,
        )
        for sampling, draw in zip(params, draws, strict=True)
    ]


def _draw(logits: Tensor, peaks: Tensor, settings: Tensor, filtered: bool) -> Tensor:
    """Sums weights as integers: a parallel sum of floats may differ from run to run."""
    vocabulary, ids = logits.shape[1], None
    temperature, top_k, top_p, min_p, point = settings.split(1, 1)
    if filtered:
        logits, ids = logits.flip(1).sort(dim=1, descending=True, stable=True)
        logits.masked_fill_(logits < logits.gather(1, top_k.long() - 1), -torch.inf)
    shares = logits.sub_(peaks).div_(temperature.float()).exp_().nan_to_num_(0)
    weights = (shares * _LIKELIEST).long()
    if filtered:
        running = weights.cumsum(dim=1)
        enough = (running[:, -1:] * top_p).ceil().long()
        weights[:, 1:].masked_fill_(running[:, :-1] >= enough, 0)
    running = weights.masked_fill_(shares < min_p.float(), 0).cumsum(dim=1)
    total = running[:, -1:]
    # The clamp is for a row that is not finite, which has no weight at all.
    target = torch.minimum((total * point).long(), total - 1).clamp(min=0)
    picked = torch.searchsorted(running, target, right=True).clamp(max=vocabulary - 1)
    return (picked if ids is None else vocabulary - 1 - ids.gather(1, picked))[:, 0]
