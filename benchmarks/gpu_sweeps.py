"""For gpu.py: a kernel's microseconds at an 8B's sizes, as it is set and with one setting changed.

Each is timed within a graph, over copies of its data that no L2 cache holds.
"""

import functools
import time
from unittest import mock

import gpu_checks
import torch
from triton.runtime.errors import OutOfResources

from lorafleet_kernels import triton as modules
from lorafleet_kernels.tables import (
    BLOCK_TOKENS,
    NO_AFFINE,
    KVCache,
    LoraWeights,
    PagedSequences,
    Projection,
    Scoring,
)
from lorafleet_kernels.triton.backend import Mechanism, TritonKernels
from lorafleet_kernels.weights import FourBit

_RANK = 16


def _microseconds(place, calls):
    """Of one of the calls. None if the setting does not fit this GPU."""

    def run():
        for call in calls:
            call()

    try:
        if place.device.type == "cuda":
            run = TritonKernels(place.device, torch.float16).capture(run)
    except OutOfResources:
        return None
    times = []
    for _ in range(1 if place.tiny else 10):
        torch.zeros(1, device=place.device).item()
        start = time.perf_counter()
        run()
        torch.zeros(1, device=place.device).item()
        times.append(time.perf_counter() - start)
    return 1e6 * min(times) / len(calls)


def _with_tiles(place, calls, module, name, changes):
    """`name` is the module's function that gives a tile's sizes, or those of several kernels."""
    usual, figures = getattr(module, name), {"as set": _microseconds(place, calls)}

    def changed(key, value, *arguments):
        def change(tile):
            return tile | {key: value} if key in tile else tile

        tiles = usual(*arguments)
        return change(tiles) if isinstance(tiles, dict) else tuple(map(change, tiles))

    for key, value in changes[:1] if place.tiny else changes:
        with mock.patch.object(module, name, functools.partial(changed, key, value)):
            figures[f"{key} {value}"] = _microseconds(place, calls)
    return figures


def _kernels(place):
    kernels = TritonKernels(place.device, gpu_checks.usual_dtype(place))
    random = functools.partial(torch.randn, dtype=kernels.dtype, device=place.device)
    return kernels, random, 1 if place.tiny else 32


def attention(place):
    kernels, random, copies = _kernels(place)
    heads, kv_heads, size = (2, 1, 16) if place.tiny else (32, 8, 128)
    loads = {
        "32 x 256": [(255, 1)] * 32,
        "31 x 256 + 16000": [(255, 1)] * 31 + [(15999, 1)],
        "a prompt's last 2048 of 8000": [(5952, 2048)],
    }
    changes = [("num_stages", 2), ("num_stages", 3), ("num_stages", 5), ("KEYS", 32), ("KEYS", 128)]
    figures, usual_splits = {}, kernels.spare_splits
    for name, spans in ({"1 x 4": [(3, 1)]} if place.tiny else loads).items():
        tables, blocks = [], 0
        for start, count in spans:
            tables.append((start, count, range(blocks, blocks - (start + count) // -BLOCK_TOKENS)))
            blocks = tables[-1][2].stop
        pages = (blocks, kv_heads, size, BLOCK_TOKENS), (blocks, kv_heads, BLOCK_TOKENS, size)
        caches = [KVCache(*map(random, pages)) for _ in range(copies)]
        q, by_splits = random(sum(count for _, count in spans), heads, size), {}
        for splits in (64, 256, 512, usual_splits)[-2 if place.tiny else 0 :]:
            kernels.spare_splits = splits
            batch = kernels.plan_attention(PagedSequences.of(tables, place.device))
            calls = [
                functools.partial(kernels.attention, q, c, batch, Scoring(0.1)) for c in caches
            ]
            by_splits[f"spare_splits {splits}"] = _microseconds(place, calls)
        figures[name] = _with_tiles(place, calls, modules.attention, "tile", changes) | by_splits
    return figures


def lora(place):
    """32 adapters' q, k and v, with the base's product."""
    kernels, random, copies = _kernels(place)
    inputs, widths, slots = (32, (32, 16, 16), 2) if place.tiny else (4096, (4096, 1024, 1024), 32)
    each = 2 * _RANK * inputs
    starts = each * torch.arange(slots * copies * 3).view(slots, -1)
    rows = [starts, starts + each // 2, *(torch.full_like(starts, n) for n in (_RANK, NO_AFFINE))]
    places, scales = torch.stack(rows, dim=2), torch.ones(starts.shape)
    weights = LoraWeights(
        random(each * starts.numel()), places.to(place.device), scales.to(place.device)
    )
    layers = [kernels.pack(random(sum(widths), inputs)) for _ in range(copies)]
    changes = [("DEPTH", 64), ("DEPTH", 256), ("SPLITS", 4), ("COLUMNS", 64), ("COLUMNS", 512)]
    decodes, figures = [(1, slot) for slot in range(slots)], {}
    loads = {"decodes": decodes, "decodes and a prompt": [*decodes, (512, 0)]}
    for name, runs in list(loads.items())[: 2 - place.tiny]:
        batch = kernels.plan_lora(weights, runs, _RANK, {0: (places[0], scales[0])})
        x = random(sum(count for count, _ in runs), inputs)
        calls = [
            functools.partial(kernels.project, x, layer, Projection(3 * n, widths), batch)
            for n, layer in enumerate(layers)
        ]
        figures[name] = _with_tiles(place, calls, modules.lora, "tiles", changes)
        with mock.patch.object(kernels, "mechanisms", set()):
            figures[name]["one stream"] = _microseconds(place, calls)
        alone = [functools.partial(kernels.linear, x, layer) for layer in layers]
        figures[name]["base only"] = _microseconds(place, alone)
    return figures


def four_bit(place):
    """Each way to multiply by a down_proj, beside its 16-bit product."""
    kernels, random, copies = _kernels(place)
    outputs, inputs = (8, 128) if place.tiny else (4096, 14336)
    words = torch.randint(1 << 31, (inputs // 8, outputs), dtype=torch.int32, device=place.device)
    scales = random(inputs // 128, outputs).float()
    weight = FourBit(words, scales, torch.full_like(scales, 8, dtype=torch.uint8), 128, inputs)
    packed = [kernels.pack(weight).weight for _ in range(copies)]
    ours = functools.partial(modules.four_bit.linear, tensor_cores=kernels.tensor_cores)
    ways = {
        "16 bits": (torch.nn.functional.linear, [random(outputs, inputs) for _ in range(copies)]),
        "ours": (functools.partial(ours, split=False), packed),
        "ours, split": (functools.partial(ours, split=True), packed),
        "widened": (modules.four_bit.linear_in_cublas, packed),
    }
    if Mechanism.TORCH_FOUR_BIT in kernels.mechanisms:
        ways["torch's"] = (modules.four_bit.linear_in_torch, packed)
    figures = {}
    for tokens in (1,) if place.tiny else (1, 16, 32, 64, 128, 256, 2048):
        x = random(tokens, inputs)
        figures[f"{tokens} tokens"] = {
            name: _microseconds(place, [functools.partial(way, x, one) for one in weights])
            for name, (way, weights) in ways.items()
        }
    return figures
