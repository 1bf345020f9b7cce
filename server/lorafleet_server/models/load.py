"""Loads a base as a `Model`, on the fastest kernels that pass their self-test."""

import torch

from lorafleet_kernels.choose import choose_device, choose_dtype, choose_kernels
from lorafleet_kernels.interface import Kernels
from lorafleet_server.models.decoder import Decoder
from lorafleet_server.models.interface import Model
from lorafleet_server.models.loading.checkpoint import Checkpoint
from lorafleet_server.models.shard import Shard
from lorafleet_server.models.spec import BaseFiles


def load_model(
    base: BaseFiles, *, device: str, dtype: str, threads: int, rank: int = 0, ranks: int = 1
) -> Model:
    """The whole model, or with several `ranks` one rank's `ShardedModel`."""
    torch.set_num_threads(threads)
    chosen_device = choose_device(device)
    chosen_dtype = choose_dtype(dtype, base.spec.checkpoint_dtype, chosen_device)
    config = Shard(base.config, rank, ranks).config if ranks > 1 else base.config
    kernels = choose_kernels(
        chosen_device, chosen_dtype, threads, [(config.heads, config.kv_heads, config.head_dim)]
    )
    model = load_decoder(base, kernels, rank, ranks)
    if kernels.has_thread_pool:
        torch.set_num_threads(1)  # torch's idle threads spin, and would take the kernels' cores
    return model


def load_decoder(base: BaseFiles, kernels: Kernels, rank: int = 0, ranks: int = 1) -> Decoder:
    """A base of a native family, on the given kernels."""
    shard = Shard(base.config, rank, ranks) if ranks > 1 else None
    return Decoder(base.config, Checkpoint(base.folder, base.config), kernels, shard)


def check_ranks(base: BaseFiles, ranks: int) -> None:
    """Raises a `ModelError` unless that many ranks can share the model."""
    Shard(base.config, 0, ranks)
