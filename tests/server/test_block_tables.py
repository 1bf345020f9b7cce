"""Block tables that stay on the device."""

import random

import pytest
import torch

from lorafleet_kernels.selftest import KernelMismatch
from lorafleet_kernels.tables import BLOCK_TOKENS, Bucket
from lorafleet_server.engine.execution.block_tables import BlockTables
from lorafleet_server.engine.execution.graph_tables import GraphTables
from lorafleet_server.models.batch import Span

CPU = torch.device("cpu")


def span(request_id, start, count, blocks):
    return Span(request_id, start, [0] * count, 1, start + count, blocks, None, 1)


@pytest.mark.parametrize("way", ["eager", "graph", "whole copies"])
def test_the_device_has_every_block_that_a_step_reaches(way):
    """Sequences come with cached prefixes, go back after wrong drafts, and leave."""
    choose, tables = random.Random(0), BlockTables(3, 2, 400, CPU)
    tables.copies_whole = way == "whole copies"
    bucket, running = Bucket(24, 3, True), {}
    graph = GraphTables(CPU, lambda writers: tables.plan([], writers(bucket)))
    changes = graph.fill(lambda writers: tables.plan([], writers(bucket)))
    for _ in range(200):
        spans = []
        for request_id in choose.sample(range(3), choose.randint(1, 3)):
            if request_id not in running or running[request_id][0] > 390 or choose.random() < 0.1:
                tables.forget(request_id)
                blocks = [choose.sample(range(1, 9999), 25) for _ in range(2)]
                running[request_id] = choose.choice([0, 16, 320]), blocks
            (start, blocks), count = running[request_id], choose.randint(1, 8)
            spans.append(span(request_id, start, count, blocks))
            running[request_id] = start + choose.randint(1, count), blocks
        entries = tables.extend(tables.missing(spans))
        if way == "eager":
            tables.upload(entries)
        else:
            graph.fill(lambda writers, new=entries: tables.plan(new, writers(bucket)))
            tables.write(changes)
        for group, paged in enumerate(tables.paged(spans)):
            for one, (start, count, offset) in zip(spans, paged.spans, strict=True):
                reached = -(-(start + count) // BLOCK_TOKENS)
                held = paged.tables[offset : offset + reached].tolist()
                assert held == one.blocks[group][:reached]


def test_a_step_of_a_long_request_brings_only_its_new_block():
    tables, blocks = BlockTables(1, 1, 200_000, CPU), [list(range(7000))]
    tables.extend(tables.missing([span(0, 99_998, 1, blocks)]))
    assert tables.missing([span(0, 99_999, 1, blocks)]) == {}
    assert tables.missing([span(0, 100_000, 1, blocks)]) == {0: [[6250]]}


def test_the_check_notices_entries_that_do_not_arrive(monkeypatch):
    BlockTables(1, 2, 64, CPU).check()
    monkeypatch.setattr(BlockTables, "write", lambda self, changes: None)
    with pytest.raises(KernelMismatch, match="differ from the host's"):
        BlockTables(1, 2, 64, CPU).check()
