"""The GPU's way through the engine. Without a GPU, capture has a strict stand-in."""

import gc
import logging
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from triton.runtime.interpreter import InterpretedFunction

from lorafleet_kernels.triton import pointwise
from lorafleet_kernels.triton.backend import TritonKernels
from lorafleet_kernels.triton.graphs import CudaGraphs
from lorafleet_server.engine.cache import budget
from lorafleet_server.engine.execution import cuda_graphs
from lorafleet_server.engine.execution.warmup import WarmUp
from lorafleet_server.engine.settings import EngineSettings
from lorafleet_server.models.load import load_decoder
from lorafleet_server.models.loading.locate import locate
from lorafleet_server.models.spec import ModelError
from support import graphs, models
from support.caches import WithState, poison_freed_blocks
from support.engines import Driver, prompt

GPU = torch.cuda.is_available()
interpreted = pytest.mark.skipif(GPU, reason="it needs Triton's interpreter")
KINDS = {
    "small": {"r": 2},
    "large": {"r": 70, "target_modules": ["v_proj", "lm_head"], "use_dora": True},
    "own": {"target_modules": ["q_proj"], "modules_to_save": ["norm"]},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shallow")
    return models.make_base(folder, num_hidden_layers=1)


def decoder_of(base, capture=graphs.capture):
    kernels = TritonKernels(torch.device("cuda" if GPU else "cpu"), torch.float32)
    kernels.capture = kernels.capture or capture
    return load_decoder(locate(str(base)), kernels)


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
    folder, launch, run = (
        tmp_path_factory.mktemp("kinds"),
        InterpretedFunction.run,
        cuda_graphs.DecodeGraphs.run,
    )
    seen = SimpleNamespace(variants=set(), replayed=[], folders={None: None})

    def spy(kernel, *args, **kwargs):
        seen.variants.add(variant(kernel, args, kwargs))
        return launch(kernel, *args, **kwargs)

    def count(captured, spans, find):
        seen.replayed.append(len(spans))
        return run(captured, spans, find)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InterpretedFunction, "run", spy)
        patch.setattr(
            "lorafleet_kernels.triton.lora._RANK_PROGRAMS", 1
        )  # idle ones cost seconds here
        driver = seen.driver = Driver(base, decoder_of(base), max_num_seqs=4, max_model_len=64)
        seen.at_start, seen.variants = seen.variants, set()
        patch.setattr(cuda_graphs.DecodeGraphs, "run", count)
        for name, lora in KINDS.items():
            seen.folders[name] = models.make_adapter(base, folder / name, **lora)
            driver.bring_in(driver.add(seen.folders[name]))
        asked = [(None, 15, 5), ("small", 18, 4), ("large", 3, 4), ("own", 2, 2)]
        seen.answers = {
            name: driver.submit(prompt(length, length), name, max_tokens=tokens)
            for name, length, tokens in asked
        }
        driver.finish()
    return seen


@pytest.mark.slow
def test_replayed_steps_answer_as_peft_and_an_adapters_own_weights_run_eagerly(served, base):
    assert served.replayed == [3, 3, 1]
    for name, answer in served.answers.items():
        oracle = models.oracle(base, served.folders[name])
        assert answer.distance(oracle) < models.TOLERANCE["float32"], name


@pytest.mark.slow
def test_a_replayed_batch_repeats_bit_for_bit(served):
    def ask():
        answers = [served.driver.submit([5], name, max_tokens=2) for name in ("small", "large")]
        served.driver.finish()
        return [answer.logprobs for answer in answers]

    assert ask() == ask()


@pytest.mark.slow
@interpreted
def test_no_request_needs_a_kernel_that_start_up_did_not_compile(served):
    assert served.variants and served.variants <= served.at_start


@pytest.mark.slow
def test_graphs_follow_each_cache_groups_table_with_a_step_in_flight(tmp_path, monkeypatch):
    monkeypatch.setattr(WarmUp, "compile", lambda self: None)
    monkeypatch.setattr(cuda_graphs, "batch_sizes", lambda most: [most])
    monkeypatch.setattr("lorafleet_kernels.triton.lora._RANK_PROGRAMS", 1)
    base = models.make_base(tmp_path, family="ministral", sliding_window=3)
    sizes = {"max_num_seqs": 2, "max_model_len": 128, "max_num_batched_tokens": 24}
    driver = Driver(base, decoder_of(base), overlap=True, **sizes)
    assert driver.engine.model_runner.graphs and len(driver.engine.model_runner.layout.windows) == 2
    poison_freed_blocks(driver.engine)
    answers = [driver.submit(prompt(length, length), max_tokens=3) for length in (17, 4)]
    driver.finish()
    assert max(answer.distance(models.oracle(base)) for answer in answers) < 1e-4


def stale_inputs(function):
    function()
    return lambda: None


def refused(function):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize(
    ("capture", "cause"), [(stale_inputs, "differs from an eager"), (refused, "not permitted")]
)
def test_graphs_that_fail_are_given_up_loudly(base, caplog, monkeypatch, capture, cause):
    monkeypatch.setattr(WarmUp, "compile", lambda self: None)
    with caplog.at_level(logging.WARNING):
        driver = Driver(base, decoder_of(base, capture), max_num_seqs=1)
    assert "SLOW PATH" in caplog.text and cause in caplog.text
    assert driver.ask([7], max_tokens=1).distance(models.oracle(base, None)) < 1e-4


@pytest.mark.slow
def test_the_self_test_notices_padding_that_writes_to_the_cache(served, monkeypatch):
    engine = served.driver.engine
    captured = engine.model_runner.graphs
    monkeypatch.setattr(cuda_graphs, "NO_SLOT", 0)
    monkeypatch.setattr(captured, "sizes", [4])
    with torch.inference_mode(), pytest.raises(Exception, match="writes its padding"):
        WarmUp(engine.model, engine.model_runner.layout, engine.adapters.weights).check(
            captured, engine.model_runner.cache
        )


def test_no_garbage_is_collected_during_a_capture(monkeypatch):
    monkeypatch.setattr(torch, "cuda", mock.MagicMock())
    collecting = []
    CudaGraphs()(lambda: collecting.append(gc.isenabled()))
    assert collecting == [True, False] and gc.isenabled()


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
        tables = step.attention[0]
        shapes.append((len(step.token_ids), len(logits), -(-tables.context // 16)))
        return logits

    monkeypatch.setattr(decoder, "forward", spy)
    monkeypatch.setattr(budget, "SCORED_TOKENS", 5)
    settings = EngineSettings(max_num_seqs=2)
    assert budget.working_bytes(decoder, settings, 20, 48, lambda run: run() or 100) == 300
    assert shapes == [(20, 8, 3), (2, 2, 1)]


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
