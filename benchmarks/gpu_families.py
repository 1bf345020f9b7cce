"""For gpu.py: a hybrid, Gemma 4 and gpt-oss, all with experts, against transformers' classes."""

import copy

import gpu_shapes
import torch
import transformers
from gpu_checks import FLOAT32_TOLERANCE, compilations
from gpu_rig import prompts

from lorafleet_adapters import artifact, modules
from lorafleet_adapters.storage.store import digest_of
from lorafleet_kernels import slow_paths
from lorafleet_kernels.choose import choose_kernels
from lorafleet_kernels.triton.backend import TritonKernels
from lorafleet_server.engine.core import Engine
from lorafleet_server.engine.request import Failure, Request, SamplingParams
from lorafleet_server.engine.settings import EngineSettings
from lorafleet_server.models.load import load_decoder
from lorafleet_server.models.loading.locate import locate

_SMALL = {"vocab_size": 96, "hidden_size": 32, "head_dim": 16, "initializer_range": 0.15}
_SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
_DELTA = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
_DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 24}
FAMILIES = {
    "qwen3_5": _DELTA
    | _EXPERTS
    | {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 24},
    "gemma4": _EXPERTS
    | {"top_k_experts": 2, "intermediate_size": 24, "sliding_window": 9, "global_head_dim": 32}
    | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 96},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 24}
    | {"sliding_window": 9},
}
_RANK = 3


@torch.inference_mode()
def engine(place, family):
    """In float32, since in a half type a near tie may choose another expert."""
    on_gpu = place.device.type == "cuda"
    torch.manual_seed(0)
    layers = 2 if place.tiny else 9 if family == "gemma4" else 4  # enough to share a KV cache
    config = getattr(gpu_shapes, family)(layers, **_SMALL | FAMILIES[family])
    base = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    base.save_pretrained(folder := place.scratch / family)
    files = locate(str(folder))
    if on_gpu:
        kernels = choose_kernels(
            place.device, torch.float32, 1, files.config.attention_shapes(), False
        )
    else:
        kernels = TritonKernels(place.device, torch.float32)
    memory = dict.fromkeys(("kv_cache_memory_bytes", "adapter_memory_bytes"), 32 << 20)
    settings = EngineSettings(
        max_num_seqs=4, max_num_batched_tokens=200, max_model_len=512, **memory
    )
    served = Engine(load_decoder(files, kernels), settings)
    tuned = _with_adapter(base, files.spec, path := folder / "adapter")
    served.add_adapter(digest := digest_of(path), path, None)

    lengths, tokens = ([25, 2], 2) if place.tiny else ([300, 1, 70, 25], 20)
    asked = list(zip(prompts(0, lengths, config.vocab_size), [digest, None] * 2, strict=False))
    with compilations() as compiled:
        answers = _generate(served, asked, tokens) + _generate(served, asked[:1], tokens)
    assert not slow_paths.reported(), f"it runs without {slow_paths.reported()}"
    assert not compiled, f"requests made Triton compile {compiled}"
    assert served.model_runner.graphs or not on_gpu, "it has no graphs"
    assert answers[-1][0].cached_tokens, "a repeated prompt was computed again"
    errors = []
    for (prompt, adapter), outputs in zip(asked + asked[:1], answers, strict=True):
        ids, reported = zip(*(output.token[:2] for output in outputs), strict=True)
        logits = (tuned if adapter else base)(torch.tensor([[*prompt, *ids[:-1]]])).logits
        exact = logits[0, -tokens:].log_softmax(-1)[range(tokens), ids]
        errors.append((exact - torch.tensor(reported)).abs().max().item())
    assert max(errors) <= FLOAT32_TOLERANCE, f"it is {errors} from transformers"
    return {"error": max(errors)}


def _with_adapter(base, spec, path):
    """Writes LoRA for every linear and stack of experts, and returns the base with it merged."""
    tuned, parts = copy.deepcopy(base), {}
    for key, weight in tuned.named_parameters():
        name = modules.canonical(key).removesuffix(".weight")
        if name == modules.HEAD or not (name in spec.linears or name.endswith("_proj")):
            continue
        *stacked, outputs, inputs = spec.shapes()[name]
        a, b = (0.1 * torch.randn(*stacked, *size) for size in ((_RANK, inputs), (outputs, _RANK)))
        weight += b @ a if weight.shape[-2:] == (outputs, inputs) else (b @ a).mT
        parts[name] = {artifact.LOW_RANK_A: a.numpy(), artifact.LOW_RANK_B: b.numpy()}
    artifact.write(artifact.Contents(parts, dict.fromkeys(parts, 1)), path)
    return tuned


def _generate(served, asked, tokens):
    sampling, answers = SamplingParams(max_tokens=tokens, logprobs=0), [[] for _ in asked]
    for number, (prompt, adapter) in enumerate(asked):
        served.submit(Request(id=number, prompt=prompt, sampling=sampling, adapter=adapter))
    while served.scheduler.sequences:
        for output in served.step():
            if isinstance(output, Failure):
                raise output.error
            answers[output.request_id].append(output)
    return answers
