"""Checks each of the Triton backend's speed-ups at start-up, and drops those that fail.

This comes before the self-test, which would give a whole operation to the reference.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from lorafleet_kernels import selftest, slow_paths
from lorafleet_kernels.selftest import AttentionShape, SelfTest
from lorafleet_kernels.tables import MATRIX_ALIGNMENT, NO_AFFINE, LoraWeights, Projection, Scoring
from lorafleet_kernels.triton import four_bit
from lorafleet_kernels.triton.backend import Mechanism, TritonKernels
from lorafleet_kernels.triton.graphs import CudaGraphs


def drop_failing(kernels: TritonKernels, shapes: Sequence[AttentionShape]) -> None:
    """Tries each mechanism with the others off, and keeps those that pass."""
    test, wanted, kept = SelfTest(kernels), kernels.mechanisms, set()
    for mechanism, check in _checks(test, kernels, shapes).items():
        if mechanism not in wanted:
            continue
        kernels.mechanisms = {mechanism}
        try:
            check()
        except Exception as error:  # compilers and drivers raise anything
            slow_paths.report(mechanism.value, error)
        else:
            kept.add(mechanism)
    kernels.mechanisms = kept


def _checks(
    test: SelfTest, kernels: TritonKernels, shapes: Sequence[AttentionShape]
) -> dict[Mechanism, Callable[[], None]]:
    def attention(*spans: tuple[int, int]) -> None:
        for shape in dict.fromkeys(shapes):
            for rule in (Scoring(shape[2] ** -0.5), Scoring(0.2, cap=3.0, window=200)):
                test.attention(*shape, spans, rule)

    def torchs_kernel() -> None:
        for tokens, group_size in zip((1, 3, 9, 16), four_bit.TORCH_GROUPS, strict=True):
            test.four_bit(tokens, 24, 1280, group_size)

    # Contexts are all long, since a short one's larger values would hide errors.
    large = four_bit.most_tokens(kernels.dtype, kernels.tensor_cores) + 1
    return {
        Mechanism.SPLIT_KEYS: partial(attention, (300, 1), (100, 1), (140, 1)),
        Mechanism.UNMASKED_TILES: partial(attention, (250, 20)),
        Mechanism.SECOND_STREAM: partial(_check_second_stream, kernels),
        Mechanism.SPLIT_INPUTS: partial(test.four_bit, 3, 24, 1100, 128),
        Mechanism.CUBLAS_FOUR_BIT: partial(test.four_bit, large, 67, 200, 32),
        Mechanism.TORCH_FOUR_BIT: torchs_kernel,
    }


def _check_second_stream(kernels: TritonKernels) -> None:
    """Replays two products in a row, so that a shrink which starts early reads the wrong inputs."""
    size, rank, runs = 1024, MATRIX_ALIGNMENT, [(3, 0), (2, None), (19, 0)]
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        values = torch.randn(shape, generator=generator).div(size**0.5)
        return values.to(kernels.device, kernels.dtype)

    places = torch.tensor([[[0, rank * size, rank, NO_AFFINE]]])
    scales = torch.full((1, 1), (size / rank) ** 0.5)  # so that the adapter weighs as the base does
    weights = LoraWeights(
        random(2 * rank * size), places.to(kernels.device), scales.to(kernels.device)
    )
    runs = runs if kernels.tensor_cores else runs[:2]  # an eager plan gives long ones to torch
    batch = kernels.plan_lora(weights, runs, rank, {0: (places[0], scales[0])})
    given = kernels.pack(random(size, size)), Projection(0, (size,)), batch
    x = random(sum(count for count, _ in runs), size)
    replayed = torch.empty_like(x)

    def twice() -> torch.Tensor:
        return kernels.project(kernels.project(x, *given), *given)

    replay = CudaGraphs()(lambda: replayed.copy_(twice()))  # with a stream and a pool of its own
    x.copy_(random(*x.shape))
    replay()
    selftest.compare("two streams differ from one", replayed, twice(), kernels.dtype)
