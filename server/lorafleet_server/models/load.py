"""Loads a base as a `Model`, on the fastest kernels that pass their self-test."""

import functools

import torch

from lorafleet_kernels.choose import choose_device, choose_dtype, choose_kernels
from lorafleet_kernels.interface import Kernels
from lorafleet_server.models.decoder import Decoder
from lorafleet_server.models.families.config import DecoderConfig
from lorafleet_server.models.interface import Model
from lorafleet_server.models.loading.checkpoint import Checkpoint
from lorafleet_server.models.shard import Shard
from lorafleet_server.models.spec import BaseFiles, ModelError

MODEL_IMPLS = ("auto", "vllm", "transformers")  # as in vLLM, so "vllm" is our own decoder


def load_model(
    base: BaseFiles,
    *,
    device: str,
    dtype: str,
    threads: int,
    model_impl: str = "auto",
    rank: int = 0,
    ranks: int = 1,
) -> Model:
    """The whole model, or with several `ranks` one rank's `ShardedModel`."""
    torch.set_num_threads(threads)
    chosen_device = choose_device(device)
    chosen_dtype = choose_dtype(dtype, base.spec.checkpoint_dtype, chosen_device)
    kernels_for = functools.partial(choose_kernels, chosen_device, chosen_dtype, threads)
    model: Model
    if config := _native_config(base, model_impl, ranks):
        config = Shard(config, rank, ranks).config if ranks > 1 else config
        kernels = kernels_for([(config.heads, config.kv_heads, config.head_dim)])
        model = load_decoder(base, kernels, rank, ranks)
    else:
        # Here, since transformers' modelling code takes seconds to import.
        from lorafleet_server.models.transformers.load import load_transformers_model

        model = load_transformers_model(base, chosen_device, chosen_dtype, kernels_for)
    if model.kernels.has_thread_pool:
        torch.set_num_threads(1)  # torch's idle threads spin, and would take the kernels' cores
    return model


def load_decoder(base: BaseFiles, kernels: Kernels, rank: int = 0, ranks: int = 1) -> Decoder:
    """A base of a native family, on the given kernels."""
    shard = Shard(base.config, rank, ranks) if ranks > 1 else None
    return Decoder(base.config, Checkpoint(base.folder, base.config), kernels, shard)


def check_ranks(base: BaseFiles, ranks: int, model_impl: str = "auto") -> None:
    """Raises a `ModelError` unless that many ranks can share the model."""
    if config := _native_config(base, model_impl, ranks):
        Shard(config, 0, ranks)


def _native_config(base: BaseFiles, model_impl: str, ranks: int) -> DecoderConfig | None:
    """The config for our own decoder, or None if transformers' class is to run the base."""
    if model_impl not in MODEL_IMPLS:
        raise ModelError(f"--model-impl is {model_impl!r}, not one of {', '.join(MODEL_IMPLS)}.")
    if model_impl == "vllm" or (model_impl == "auto" and base.native):
        return base.config
    if ranks > 1:
        remedy = "--model-impl auto" if base.native else "--tensor-parallel-size 1"
        raise ModelError(
            "tensor parallelism is not supported where transformers' class runs the model"
            f"{'' if base.native else f' ({base.why_not_native})'}. Use {remedy}."
        )
    return None
