"""The GPU's way through the engine. Without a GPU, capture has a strict stand-in."""

import contextlib
import gc
import itertools
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from triton.runtime.interpreter import InterpretedFunction

from lorafleet_kernels import slow_paths
from lorafleet_kernels.recurrent import ZEROS
from lorafleet_kernels.selftest import KernelMismatch
from lorafleet_kernels.triton import pointwise
from lorafleet_kernels.triton.backend import TritonKernels
from lorafleet_kernels.triton.graphs import CudaGraphs
from lorafleet_server.engine.cache import budget
from lorafleet_server.engine.execution import batch_builder, cuda_graphs
from lorafleet_server.engine.execution.cuda_graphs import Adapted, Key, StepGraphs
from lorafleet_server.engine.execution.executor import Executor
from lorafleet_server.engine.execution.graph_tables import _Writer
from lorafleet_server.engine.execution.warmup import WarmUp
from lorafleet_server.engine.settings import EngineSettings
from lorafleet_server.models.batch import Span
from lorafleet_server.models.load import load_decoder
from lorafleet_server.models.loading.locate import locate
from lorafleet_server.models.spec import ModelError
from support import graphs, models, modern_models, ranks
from support.caches import WithState, poison_freed_blocks
from support.engines import Driver, prompt

GPU = torch.cuda.is_available()
interpreted = pytest.mark.skipif(GPU, reason="it needs Triton's interpreter")
KINDS = {
    "small": {"r": 2},
    "large": {"r": 70, "target_modules": ["v_proj", "lm_head"], "use_dora": True},
    "own": {"target_modules": ["q_proj"], "modules_to_save": ["norm"]},
    "tokens": {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]},
    "saved": {"target_modules": ["q_proj"], "modules_to_save": ["k_proj"]},
}
SIZES = {"max_num_seqs": 4, "max_model_len": 64, "max_num_batched_tokens": 24}
DECODE, PROMPTS = Key(4, False, Adapted.BY_LORA), Key(24, True, Adapted.BY_LORA)
OWN_DECODE, OWN_PROMPTS = (
    key._replace(adapted=Adapted.BY_OWN_WEIGHTS) for key in (DECODE, PROMPTS)
)
PLAIN_DECODE = Key(4, False, Adapted.NOT)
EXACT = models.TOLERANCE["float32"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shallow")
    return models.make_base(folder, num_hidden_layers=1)


def decoder_of(base, capture=graphs.capture, *shard):
    kernels = TritonKernels(torch.device("cuda" if GPU else "cpu"), torch.float32)
    kernels.capture = kernels.capture or capture
    return load_decoder(locate(str(base)), kernels, *shard)


def only(patch, *keys):
    """Has start-up capture few graphs, since the interpreter is slow. Lists each step's graph."""
    taken, key_for = [], StepGraphs.key_for
    patch.setattr(cuda_graphs, "graph_keys", lambda *_: sorted(keys, reverse=True))
    patch.setattr(Executor, "check_overlap", lambda *_: None)
    patch.setattr(StepGraphs, "key_for", lambda *a: taken.append(key_for(*a)) or taken[-1])
    patch.setattr("lorafleet_kernels.triton.lora._RANK_PROGRAMS", 1)  # idle ones cost seconds here
    return taken


@pytest.fixture
def quick(monkeypatch):
    """A start with no compiling, and no slow path from an earlier test."""
    monkeypatch.setattr(WarmUp, "compile", lambda self: None)
    monkeypatch.setattr(slow_paths, "_given_up", set())
    return monkeypatch


def variant(kernel, args, kwargs):
    """What Triton compiles a kernel again for."""
    free = kernel.kwargs.get("do_not_specialize") or ()

    def kind(name, value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.data_ptr() % 16 == 0
        if isinstance(value, int) and name not in free:
            return value == 1, value % 16 == 0, value < 2**31
        return type(value)

    constants = tuple(item for item in kwargs.items() if item[0] != "grid")
    return kernel.__name__, *map(kind, kernel.arg_names, args), constants


@pytest.fixture(scope="module")
def served(base, tmp_path_factory):
    """One engine's start and its answers, with what it launched and replayed on the way."""
    folder, launch = tmp_path_factory.mktemp("kinds"), InterpretedFunction.run
    seen = SimpleNamespace(variants=set(), folders={None: None})

    def spy(kernel, *args, **kwargs):
        seen.variants.add(variant(kernel, args, kwargs))
        return launch(kernel, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InterpretedFunction, "run", spy)
        patch.setattr("lorafleet_server.engine.execution.warmup._PROMPTS", (1, 17))
        seen.taken = only(patch, DECODE, PROMPTS, OWN_DECODE, OWN_PROMPTS, PLAIN_DECODE)
        driver = seen.driver = Driver(base, decoder_of(base), overlap=True, **SIZES)
        seen.at_start, seen.variants = seen.variants, set()
        for name, lora in KINDS.items():
            seen.folders[name] = models.make_adapter(base, folder / name, **lora)
            driver.bring_in(driver.add(seen.folders[name]))
        seen.answers = {}
        for wave in (
            [("own", 14, 3), ("tokens", 3, 2), ("small", 4, 2)],
            [(None, 15, 4), ("large", 19, 2)],
            [("saved", 2, 1)],
        ):
            for name, length, tokens in wave:
                seen.answers[name] = driver.submit(prompt(length, length), name, max_tokens=tokens)
            driver.finish()
        seen.taken = list(seen.taken)
    return seen


@pytest.mark.slow
def test_every_step_is_replayed_unless_an_adapter_replaces_a_blocks_linear_layer(served):
    own, plain = [OWN_PROMPTS, OWN_DECODE, OWN_DECODE], [PROMPTS, PROMPTS, DECODE, PLAIN_DECODE]
    assert served.taken[:7] == own + plain
    assert served.taken[-1] is None and all(served.taken[:-1])


@pytest.mark.slow
def test_replayed_steps_answer_as_peft(served, base):
    for name, answer in served.answers.items():
        assert answer.distance(models.oracle(base, served.folders[name])) < EXACT, name


@pytest.mark.slow
def test_a_replay_gives_logits_for_each_token_of_a_draft(served, base):
    runner, tokens = served.driver.engine.model_runner, prompt(1, 5)
    digest = served.driver.digests["own"]
    span = Span(-1, 0, tokens, 2, 5, [[3]], digest, output_count=4, drafts=3)
    assert served.driver.engine.adapters.acquire(digest)
    assert served.driver.engine.adapters.is_ready(digest)
    assert runner.plan([span]).graph == OWN_PROMPTS
    logits = runner.run([span]).cpu()
    runner.forget(-1)
    served.driver.engine.adapters.release(digest)
    expected = models.oracle(base, served.folders["own"])(torch.tensor([tokens])).logits[0, 1:]
    assert (logits - expected).abs().max() < EXACT


@pytest.mark.slow
def test_a_replayed_batch_repeats_bit_for_bit(served):
    def ask():
        answers = [served.driver.submit([5], name, max_tokens=1) for name in ("small", "large")]
        served.driver.finish()
        return [answer.logprobs for answer in answers]

    assert ask() == ask()


@pytest.mark.slow
@interpreted
def test_no_request_needs_a_kernel_that_start_up_did_not_compile(served):
    assert served.variants and served.variants <= served.at_start


@pytest.mark.slow
def test_graphs_follow_each_cache_groups_table_with_a_step_in_flight(tmp_path, quick):
    key = Key(12, True, Adapted.NOT)
    taken = only(quick, key)
    base = models.make_base(tmp_path, family="ministral", sliding_window=3)
    sizes = {"max_num_seqs": 2, "max_model_len": 128, "max_num_batched_tokens": 12}
    driver = Driver(base, decoder_of(base), overlap=True, **sizes)
    assert len(driver.engine.model_runner.layout.windows) == 2
    poison_freed_blocks(driver.engine)
    answers = [driver.submit(prompt(length, length), max_tokens=3) for length in (17, 4)]
    driver.finish()
    assert set(taken) == {key}
    assert max(answer.distance(models.oracle(base)) for answer in answers) < 1e-4


@pytest.mark.slow
def test_graphs_follow_a_hybrids_slots_and_the_self_test_notices_wrong_ones(tmp_path, quick):
    key = Key(28, True, Adapted.NOT)
    taken, base = only(quick, key), modern_models.make_base(tmp_path, "qwen3.5")
    sizes = {"max_num_seqs": 1, "max_model_len": 64, "max_num_batched_tokens": 28}
    driver = Driver(base.folder, decoder_of(base.folder), overlap=True, **sizes)
    answers = [driver.ask(prompt(0, 25), max_tokens=tokens) for tokens in (1, 2)]
    assert set(taken) == {key} and answers[1].outputs[0].cached_tokens == 16
    assert max(answer.distance(base.model) for answer in answers) < EXACT

    def from_zeros(sequences, writer, plan=batch_builder.plan_recurrent):
        if isinstance(writer, _Writer):
            sequences = [[part._replace(read=ZEROS) for part in parts] for parts in sequences]
        return plan(sequences, writer)

    quick.setattr(batch_builder, "plan_recurrent", from_zeros)
    engine, runner = driver.engine, driver.engine.model_runner
    with torch.inference_mode(), pytest.raises(KernelMismatch, match="differs"):
        WarmUp(engine.model, runner.layout, engine.adapters.weights).check(runner.graphs, key, 8)


@pytest.mark.slow
@pytest.mark.parametrize("key", [Key(8, True, Adapted.BY_LORA), PLAIN_DECODE])
def test_the_self_tests_eager_products_have_a_graphs_rows(base, quick, key):
    """cuBLAS rounds by a product's size, and a router can make another expert of one rounding."""
    only(quick, key)
    linear = TritonKernels.linear
    quick.setattr(TritonKernels, "linear", lambda own, x, w: linear(own, x, w) * (1 + len(x) / 9))
    assert Driver(base, decoder_of(base), **SIZES).engine.model_runner.graphs


def stale_inputs(function):
    function()
    return lambda: None


def refused(function):
    raise RuntimeError("operation not permitted when stream is capturing")


def failing_once(capture, number=0):
    """The stand-in, but for one capture."""
    count = itertools.count()
    return lambda function: (capture if next(count) == number else graphs.capture)(function)


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize(
    ("capture", "cause"), [(stale_inputs, "differs from an eager"), (refused, "not permitted")]
)
def test_a_kind_of_graph_that_fails_is_given_up_alone_and_loudly(
    base, caplog, quick, capture, cause
):
    prompts, decode = Key(2, True, Adapted.NOT), Key(1, False, Adapted.NOT)
    taken = only(quick, prompts, decode)
    driver = Driver(base, decoder_of(base, failing_once(capture)), max_num_seqs=1)
    assert slow_paths.reported() == ("CUDA graphs for prompts",) and cause in caplog.text
    assert driver.ask([7, 8], max_tokens=2).distance(models.oracle(base, None)) < EXACT
    assert taken == [None, decode]


@pytest.mark.slow
@interpreted
def test_ranks_replay_their_all_reduces_and_give_up_what_fails_on_one(base, quick, tmp_path):
    taken = only(quick, Key(4, True, Adapted.NOT), DECODE)
    graphs.share_between_ranks(quick, ranks.Sums)

    def broken_after_its_sums(function):
        function()
        refused(function)

    def load(_, kernels, rank, size):
        capture = failing_once(broken_after_its_sums) if rank else graphs.capture
        return decoder_of(base, capture, rank, size)

    quick.setattr(ranks, "load_decoder", load)
    driver = ranks.Ranks(base, 2, overlap=True, **SIZES)
    folder = models.make_adapter(base, tmp_path / "small", **KINDS["small"])
    answer = driver.ask([7, 8], driver.add(folder), max_tokens=3)
    assert slow_paths.reported() == ("CUDA graphs for prompts",)
    assert taken == [None, DECODE, DECODE]
    assert answer.distance(models.oracle(base, folder)) < EXACT


def pad_with_zeros(patch):
    put = _Writer.put
    patch.setattr(
        _Writer, "put", lambda self, rows, width, most=0, _=0: put(self, rows, width, most)
    )


def lose_gains(patch):
    plan = cuda_graphs._plan_own_weights

    def no_gains(runs, *rest):
        bound = [r.binding and replace(r.binding, gain_pages=None) for r in runs]
        return plan([r._replace(binding=b) for r, b in zip(runs, bound, strict=True)], *rest)

    patch.setattr(cuda_graphs, "_plan_own_weights", no_gains)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "key", "cause"),
    [(pad_with_zeros, PLAIN_DECODE, "writes its padding"), (lose_gains, OWN_DECODE, "differs")],
)
def test_the_self_test_notices_wrong_tables(served, monkeypatch, fault, key, cause):
    engine, runner = served.driver.engine, served.driver.engine.model_runner
    fault(monkeypatch)
    with torch.inference_mode(), pytest.raises(KernelMismatch, match=cause):
        WarmUp(engine.model, runner.layout, engine.adapters.weights).check(runner.graphs, key, 8)


@pytest.mark.parametrize("step_tokens", [1, 24, 2048, 5000])
def test_every_size_of_step_has_a_graph_that_pads_it_little(step_tokens):
    keys = cuda_graphs.graph_keys(EngineSettings(), step_tokens, None)
    for has_prompts, adapted in itertools.product((True, False), Adapted):
        sizes = sorted(key.tokens for key in keys if key[1:] == (has_prompts, adapted))
        assert sizes[-1] == (step_tokens if has_prompts else min(128, step_tokens))
        assert all(0 < b - a <= max(64, a // 4) for a, b in itertools.pairwise([0, *sizes]))


def test_no_garbage_is_collected_during_a_capture(monkeypatch):
    monkeypatch.setattr(torch, "cuda", mock.MagicMock())
    collecting = []
    CudaGraphs()(lambda: collecting.append(gc.isenabled()))
    assert collecting == [True, False] and gc.isenabled()


@pytest.mark.parametrize("torch_recovers", [False, True])
def test_a_capture_that_cuda_rejects_does_not_fail_the_next(monkeypatch, torch_recovers):
    """The stand-in keeps the books of torch's two allocators, which up to 2.12 stay open."""
    device, pinned, rejected = set(), set(), iter([False, True, False, False])

    def end(_, pool):
        if pool not in device:
            raise RuntimeError("not currently recording")
        device.remove(pool)

    @contextlib.contextmanager
    def capturing(graph, pool, *_):
        assert pool not in device | pinned, "already recording"
        pools.append(pool), device.add(pool), pinned.add(pool)
        yield
        if not (is_rejected := next(rejected)) or torch_recovers:
            device.remove(pool), pinned.remove(pool)
        if is_rejected:
            raise RuntimeError("invalidated")

    monkeypatch.setattr(torch, "cuda", mock.MagicMock(graph=capturing, graph_pool_handle=object))
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", end, raising=False)
    capture, pools = CudaGraphs(), []
    capture(int)
    with pytest.raises(RuntimeError, match="invalidated"):
        capture(int)
    capture(int), capture(int)
    assert not device and pools[0] is pools[1] and pools[2] is pools[3]


def test_enforce_eager_captures_nothing(base, monkeypatch, caplog):
    monkeypatch.setattr(WarmUp, "compile", lambda self: None)
    driver = Driver(base, decoder_of(base, refused), enforce_eager=True)
    assert driver.engine.model_runner.graphs is None and "SLOW PATH" not in caplog.text


@pytest.mark.parametrize("cause", ["state", "not capturable"])
def test_a_model_that_a_graph_cannot_hold_runs_eagerly(base, monkeypatch, caplog, cause):
    monkeypatch.setattr(WarmUp, "compile", lambda self: None)
    model = decoder_of(base, refused)
    model.capturable = cause == "state"
    driver = Driver(base, WithState(model) if cause == "state" else model)
    assert driver.engine.model_runner.graphs is None and "SLOW PATH" not in caplog.text


@pytest.mark.slow
def test_memory_is_profiled_on_the_largest_step_and_the_largest_graph(base, monkeypatch):
    decoder, shapes = decoder_of(base), []
    forward = decoder.forward

    def spy(step, caches):
        logits = forward(step, caches)
        ends = [start + count for start, count, _ in step.attention[0].sequences.spans]
        shapes.append((len(step.token_ids), len(logits), max(ends, default=0)))
        return logits

    monkeypatch.setattr(decoder, "forward", spy)
    monkeypatch.setattr(budget, "SCORED_TOKENS", 5)
    settings = EngineSettings(max_num_seqs=2)
    assert budget.working_bytes(decoder, settings, 20, 48, lambda run: run() or 100) == 200
    assert shapes == [(20, 8, 48), (20, 20, 0), (2, 2, 0)]


@pytest.mark.parametrize(
    ("given", "sizes"),
    [((None, None), (60, 30)), ((80, None), (80, 10)), ((None, 70), (20, 70)), ((95, 1), (95, 1))],
)
def test_a_size_that_is_not_given_is_what_the_other_leaves_of_a_gpu(given, sizes):
    settings = EngineSettings(kv_cache_memory_bytes=given[0], adapter_memory_bytes=given[1])
    assert budget.divide_device_bytes(90, settings) == sizes


@pytest.mark.parametrize("given", [{}, {"kv_cache_memory_bytes": 9}, {"adapter_memory_bytes": 9}])
def test_a_gpu_with_nothing_to_spare_names_the_flag_that_helps(given):
    with pytest.raises(ModelError, match="Raise --gpu-memory-utilization"):
        budget.divide_device_bytes(0, EngineSettings(**given))


@interpreted
def test_the_stand_in_replays_addresses_and_values_from_capture_time():
    state = SimpleNamespace(x=torch.ones(1, 4), factor=2.0, out=torch.zeros(1, 2))
    first = state.x
    again = graphs.capture(
        lambda: state.out.copy_(pointwise.gate(state.x + 1, False, state.factor))
    )
    state.x, state.factor = torch.zeros(1, 4), 5.0
    first.fill_(29)
    again()
    assert state.out.tolist() == [[1800, 1800]]
    del first
    with pytest.raises(graphs.CaptureError, match="freed"):
        again()


@pytest.mark.parametrize(
    "crossing",
    [torch.Tensor.tolist, lambda x: x.sum() > 0 or 1, lambda x: x[x > 0], lambda x: x[[0, 1]]],
)
def test_the_stand_in_refuses_what_crosses_between_host_and_device(crossing):
    x = torch.ones(3)
    with pytest.raises(graphs.CaptureError):
        graphs.capture(lambda: crossing(x))
