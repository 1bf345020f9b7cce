"""What only the Triton backend has: its tables, its speed-ups, and their checks at start-up."""

import contextlib
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("triton")

from lorafleet_kernels import slow_paths
from lorafleet_kernels.selftest import SelfTest
from lorafleet_kernels.tables import Bucket, PagedSequences, Scoring, TableWriter
from lorafleet_kernels.triton import attention, four_bit, lora, mechanisms, tables
from lorafleet_kernels.triton.backend import Mechanism, TritonKernels
from lorafleet_kernels.weights import FourBit, pack_nibbles
from support import graphs, interpreter

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
interpreted = pytest.mark.skipif(GPU, reason="it needs Triton's interpreter")


class Padding(TableWriter):
    """Writes a graph's tables, and notes their shapes."""

    def __init__(self, bucket):
        super().__init__(DEVICE)
        self.bucket, self.shapes = bucket, []

    def put(self, rows, width, most=0, padding=0):
        table, rows = np.full((most, width), padding), np.reshape(rows, (-1, width))
        table[: len(rows)] = rows
        self.shapes.append(table.shape)
        return super().put(table, width)


def planned(counts, writer, cached=300):
    """Both plans of a step in which each sequence has an adapter of its own."""
    sequences = PagedSequences.of([(cached, count, range(99)) for count in counts], DEVICE)
    runs = [(count, slot) for slot, count in enumerate(counts)]
    return (
        tables.plan_attention(sequences, writer, prompts_in_torch=False, spare_splits=8),
        tables.plan_lora(None, runs, 16, {}, writer, prompts_in_torch=False),
    )


def tokens_of(*chunk_tables):
    rows = itertools.chain(*(table.tolist() for table in chunk_tables))
    return sorted(first + token for first, count, *_ in rows for token in range(count))


@given(st.lists(st.sampled_from([1, 2, 9, 10, 16, 17, 64, 65, 200]), max_size=30))
def test_any_step_of_a_bucket_has_the_same_tables_and_each_token_is_in_them_once(counts):
    has_prompts = any(count > 1 for count in counts)
    empty, writer = (Padding(Bucket(sum(counts), len(counts), has_prompts)) for _ in range(2))
    planned([], empty)
    attended, adapted = planned(counts, writer)
    assert writer.shapes == empty.shapes
    first_splits = attended.splits[attended.splits[:, 4] == 0]
    assert tokens_of(attended.chunks, first_splits) == list(range(sum(counts)))
    assert tokens_of(adapted.chunks, adapted.prompt_chunks) == list(range(sum(counts)))


def test_a_long_prompt_leaves_the_decode_rows_tables_as_they_were():
    (alone, alone_lora), (mixed, mixed_lora) = (
        planned(counts, TableWriter(DEVICE)) for counts in ([1, 1, 1], [1, 1, 1, 500])
    )
    assert alone.splits.equal(mixed.splits) and alone_lora.chunks.equal(mixed_lora.chunks)
    assert len(mixed.chunks) == len(mixed_lora.prompt_chunks) == 8


def test_one_long_context_among_short_ones_takes_the_spare_splits():
    singles = [(token, 1, 199, 0) for token in range(127)] + [(127, 1, 99_999, 0)]
    splits = [token for token, *_ in tables.share_splits(singles, spare=128)]
    assert splits == [*range(127), *[127] * 103]  # of about 980 keys each


@pytest.mark.slow
def test_a_graphs_few_programs_take_all_chunks_and_stop_at_the_padding(monkeypatch):
    monkeypatch.setattr(tables, "_DECODE_PROGRAMS", 2)
    monkeypatch.setattr(tables, "_SPARE_PROMPT_PROGRAMS", 1)
    kernels = TritonKernels(DEVICE, torch.float32)
    for name in ("plan_lora", "plan_attention"):
        plan = getattr(kernels, name)
        setattr(kernels, name, lambda *given, plan=plan: plan(*given, Padding(Bucket(90, 7, True))))
    spans = [(200, 1), (0, 17), (3, 2), (20, 18), (0, 1), (5, 19)]
    runs = [(count, row % 2) for row, (_, count) in enumerate(spans)]
    runs[3], runs[4] = (18, 0), (1, 1)
    SelfTest(kernels).lora(24, (24,), [(3,), (20,)], runs)
    SelfTest(kernels).attention(2, 1, 16, spans, Scoring(0.3))


@interpreted
@pytest.mark.parametrize(("window", "masked", "unmasked"), [(1000, 1, 4), (200, 2, 2), (64, 2, 0)])
def test_a_prompt_masks_only_the_tiles_at_its_edges(monkeypatch, window, masked, unmasked):
    add_keys, masks = attention._add_keys, []
    monkeypatch.setattr(attention, "_add_keys", lambda *a: masks.append(a[-5]) or add_keys(*a))
    test = SelfTest(TritonKernels(DEVICE, torch.bfloat16))
    test.attention(1, 1, 16, [(290, 20)], Scoring(0.3, window=window))
    assert (masks.count(True), masks.count(False)) == (masked, unmasked)


def torchs_int4_product(x, words, group_size, affine):
    """What torch's kernel for CUDA asks for and computes (ATen/native/cuda/int4mm.cu)."""
    outputs, inputs = 8 * len(words), x.shape[1]
    assert x.dtype == affine.dtype == torch.bfloat16 and group_size in (32, 64, 128, 256)
    assert words.shape[1:] == (inputs / 128, 32, 4) and words.dtype == torch.int32
    assert affine.shape == (inputs / group_size, outputs, 2)
    assert x.is_contiguous() and words.is_contiguous() and affine.is_contiguous()
    # A lane of a warp holds two neighbouring inputs out of each eight, for one output.
    n, k = torch.arange(outputs)[:, None], torch.arange(inputs)
    word = words[n // 8, k // 128, n % 8 * 4 + k % 8 // 2, k % 128 // 32]
    levels = (word >> (k % 2 * 16 + k % 32 // 8 * 4) & 15) - 8
    scale, eight = affine[k // group_size, n].float().unbind(2)
    return (x.float() @ (levels * scale + eight).bfloat16().float().T).bfloat16()


@interpreted
@pytest.mark.parametrize(
    ("shape", "way"),
    [
        ((16, 24, 256, 64), "linear_in_torch"),
        ((17, 24, 256, 64), "linear"),
        ((3, 20, 256, 64), "linear"),
        ((3, 24, 192, 64), "linear"),
        ((3, 24, 384, 256), "linear"),
        ((3, 24, 256, 16), "linear"),
        ((128, 24, 128, 64), "linear"),
        ((129, 70, 200, 48), "linear_in_cublas"),
    ],
)
def test_a_four_bit_product_takes_the_way_that_fits_it(monkeypatch, shape, way):
    monkeypatch.setattr(torch, "_weight_int4pack_mm", torchs_int4_product)
    for other in {"linear", "linear_in_torch", "linear_in_cublas"} - {way}:
        monkeypatch.setattr(four_bit, other, None)
    kernels = TritonKernels(DEVICE, torch.bfloat16)
    kernels.mechanisms.add(Mechanism.TORCH_FOUR_BIT)
    SelfTest(kernels).four_bit(*shape)


@given(st.integers(1, 40), st.integers(1, 300), st.data())
def test_any_outputs_of_a_tiled_weight_read_back_exactly(outputs, inputs, data):
    nibbles, groups = torch.randint(16, (inputs, outputs)).byte(), -(-inputs // 32)
    plain = FourBit(
        pack_nibbles(nibbles), torch.rand(groups, outputs), nibbles[:groups], 32, inputs
    )
    start = data.draw(st.integers(0, outputs - 1))
    rows = slice(start, data.draw(st.integers(start + 1, outputs)))
    tiled = four_bit.TiledFourBit.of(plain, for_torch=True)
    assert tiled.outputs(rows).dense().equal(plain.dense()[rows])


class LateStream:
    """A second stream whose work is done as late as CUDA may do it: when it is waited for."""

    def __init__(self, monkeypatch):
        self.work, self.forked, self.current, self.capturing = [], False, False, False
        self.joins = 0
        shrink = lora.shrink_into
        first = SimpleNamespace(wait_stream=lambda stream: stream.finish())
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: first)
        monkeypatch.setattr(torch.cuda, "stream", LateStream.made_current)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: self.capturing)
        monkeypatch.setattr(mechanisms, "CudaGraphs", lambda: self.capture)
        monkeypatch.setattr(lora, "shrink_into", lambda *given: self.launch(shrink, *given))

    def capture(self, function):
        def captured():
            self.capturing = next(passes)
            function()
            self.capturing = False

        passes = iter((False, True))
        return graphs.capture(captured)

    def wait_stream(self, _):
        self.forked = True

    @contextlib.contextmanager
    def made_current(self):
        assert self.forked, "work on a stream that has not joined the capture"
        self.current = True
        yield
        self.current = False

    def launch(self, *call):
        if self.current:
            self.work.append(call)
        else:
            call[0](*call[1:])

    def finish(self):
        for function, *arguments in self.work:
            function(*arguments)
        self.work, self.forked, self.joins = [], False, self.joins + 1


def lose_a_split(function):
    return lambda *given: [(*row[:5], max(1, row[5] - 1)) for row in function(*given)]


def ignore_unmasked_tiles(function):
    return lambda *given: function(*given) if given[-5] else given[:3]


def refuse(_):
    def refused(*_, **__):
        raise RuntimeError("no kernel image")

    return refused


def be_off_by_a_tenth(function):
    return lambda *given: function(*given) * 1.1


FAULTS = {
    Mechanism.SPLIT_KEYS: (tables, "share_splits", lose_a_split),
    Mechanism.UNMASKED_TILES: (attention, "_add_keys", ignore_unmasked_tiles),
    Mechanism.SECOND_STREAM: (LateStream, "finish", lambda _: lambda _: None),
    Mechanism.SPLIT_INPUTS: (four_bit.add_splits, "run", refuse),
    Mechanism.CUBLAS_FOUR_BIT: (four_bit, "linear_in_cublas", be_off_by_a_tenth),
    Mechanism.TORCH_FOUR_BIT: (torch, "_weight_int4pack_mm", be_off_by_a_tenth),
}


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize("half", [0, 1])
def test_a_speed_up_that_fails_is_dropped_alone_and_reported(monkeypatch, half):
    reported, broken = [], list(Mechanism)[half::2]
    monkeypatch.setattr(slow_paths, "report", lambda name, cause: reported.append(name))
    monkeypatch.setattr(torch, "_weight_int4pack_mm", torchs_int4_product)
    kernels = TritonKernels(DEVICE, torch.bfloat16)
    kernels.mechanisms, kernels.second_stream = set(Mechanism), LateStream(monkeypatch)
    for owner, name, fault in map(FAULTS.get, broken):
        monkeypatch.setattr(owner, name, fault(getattr(owner, name)))
    mechanisms.drop_failing(kernels, [(1, 1, 16)])
    assert kernels.mechanisms == set(Mechanism) - set(broken)
    assert reported == [mechanism.value for mechanism in broken]
    assert kernels.second_stream.joins == 2 * (Mechanism.SECOND_STREAM not in broken)
    test = SelfTest(kernels)  # the faults are still there, and no longer reached
    test.attention(1, 1, 16, [(200, 1), (130, 10)], Scoring(0.25))
    for shape in ((1, 8, 1024, 128), (129, 8, 128, 128)):
        test.four_bit(*shape)


@interpreted
def test_the_interpreters_shortcuts_change_no_bit(monkeypatch):
    def results(shortcuts):
        monkeypatch.setattr(interpreter.shortcuts, "on", shortcuts)
        seen, test = [], SelfTest(TritonKernels(DEVICE, torch.bfloat16))
        test._compare = lambda _, ours, plain: seen.append(ours.clone())
        test.attention(2, 1, 16, [(130, 1), (70, 10)], Scoring(0.3, cap=2.0))
        test.lora(24, (24, 8), [(3, 20)], [(2, 0)])
        test.four_bit(2, 9, 200, 32)
        return seen

    torch.testing.assert_close(results(True), results(False), rtol=0, atol=0)


@interpreted
def test_the_interpreter_rounds_to_bfloat16_as_torch_does():
    values = torch.tensor([[1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8 - 2**-20, 3.4e38, 2 - 2**-9]])
    # A row of ones is its own norm.
    kernels = TritonKernels(DEVICE, torch.bfloat16)
    assert kernels.add_norm(torch.ones(1, 5), None, values[0], 0.0).equal(values.bfloat16())
