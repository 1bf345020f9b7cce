"""For gpu.py: a random Llama with random adapters, in PEFT and in our engine alike."""

import contextlib
import copy
import gc
import itertools
import random
import time
from dataclasses import dataclass

import peft
import torch
import transformers

from lorafleet_adapters import artifact, modules
from lorafleet_adapters.storage.store import digest_of
from lorafleet_kernels.choose import choose_kernels
from lorafleet_kernels.triton.backend import TritonKernels
from lorafleet_server.engine.core import Engine
from lorafleet_server.engine.request import Failure, Request, SamplingParams
from lorafleet_server.engine.settings import EngineSettings, usable_cores
from lorafleet_server.models.decoder import Decoder
from lorafleet_server.models.families.pretrained import model_config
from lorafleet_server.models.loading.weights import DenseWeight, LinearWeights

_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
LLAMA_8B, TINY = (128256, 4096, 14336, 32, 32, 8), (64, 32, 48, 1, 2, 1)
_SCALE = 2

# An H100 prefers cuDNN's attention, which sm_75 lacks, and which builds a plan for each new length.
torch.backends.cuda.enable_cudnn_sdp(False)


def prompts(seed, lengths, vocabulary):
    generator = random.Random(seed)
    return [generator.choices(range(vocabulary), k=length) for length in lengths]


@dataclass
class Run:
    tokens: list  # for each request
    steps: list  # in seconds
    seconds: float


class HeldWeights:
    """Stands in for a checkpoint, so that 16 GB need not go through a disk."""

    def __init__(self, model):
        self._weights = {modules.canonical(key): t for key, t in model.state_dict().items()}

    def plain(self, module):
        return self._weights[f"{module}.weight"]

    def linear(self, module):
        return LinearWeights(DenseWeight(self.plain(module)))

    def finish(self):
        self._weights.clear()


class Rig:
    """On a CPU too the engine has the Triton kernels, which the interpreter runs."""

    def __init__(self, shape, ranks, device, dtype, folder):
        self.names = [f"adapter{number}" for number in range(len(ranks))]
        self._device, self.dtype, self._folder = device, dtype, folder
        self._ids = itertools.count()
        fields = dict(zip(_FIELDS, shape, strict=True))
        llama = transformers.LlamaConfig(
            **fields, max_position_embeddings=8192, initializer_range=fields["hidden_size"] ** -0.5
        )
        self.config = model_config(llama, None)
        torch.manual_seed(0)
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(llama, dtype=dtype)
            self._weights = HeldWeights(model)
            targets = sorted(
                {name.rpartition(".")[2] for name in self.config.linears()} - {"lm_head"}
            )
            first, *others = (
                peft.LoraConfig(r=rank, lora_alpha=_SCALE * rank, target_modules=targets)
                for rank in ranks
            )
            model = peft.get_peft_model(model, first, self.names[0])
            self._layers = {
                modules.canonical(f"{key}.weight").removesuffix(".weight"): layer
                for key, layer in model.get_base_model().named_modules()
                if isinstance(layer, peft.tuners.lora.LoraLayer)
            }
            for name, lora in zip(self.names[1:], others, strict=True):
                if lora.r == first.r:
                    self._add_like_the_first(name)
                else:
                    model.add_adapter(name, lora)
        self.model = model.eval().requires_grad_(False)
        self._paths = {name: self._write(name) for name in self.names}
        self._digests = {name: digest_of(path) for name, path in self._paths.items()}

    def start(self, budget=None, **settings):
        dtype = str(self.dtype).removeprefix("torch.")
        settings = EngineSettings(device=self._device.type, dtype=dtype, **settings)
        config = self.config
        (shape,) = config.attention_shapes()
        if self._device.type == "cpu":
            kernels = TritonKernels(self._device, self.dtype)
        else:
            kernels = choose_kernels(
                self._device, self.dtype, usable_cores(), [shape], four_bit=False
            )
        self.engine = Engine(Decoder(config, self._weights, kernels), settings, budget=budget)
        for name, path in self._paths.items():
            self.engine.add_adapter(self._digests[name], path, None)

    def stop(self):
        self.engine = None
        gc.collect()
        torch.cuda.empty_cache()

    def submit(self, prompts, adapters, tokens, **rule):
        sampling, ids = SamplingParams(max_tokens=tokens, **rule), []
        for prompt, name in zip(prompts, adapters, strict=True):
            ids.append(next(self._ids))
            digest = self._digests.get(name)
            self.engine.submit(
                Request(id=ids[-1], prompt=prompt, sampling=sampling, adapter=digest)
            )
        return ids

    def timed_step(self):
        """A step's seconds and its outputs."""
        start = time.perf_counter()
        outputs = self.engine.step()
        for failure in (output for output in outputs if isinstance(output, Failure)):
            raise failure.error
        if not outputs and not self.engine.scheduler.running:
            time.sleep(0.002)  # for an adapter's load
        return time.perf_counter() - start, outputs

    def generate(self, prompts, adapters, tokens, **rule):
        start, steps = time.perf_counter(), []
        answers = {number: [] for number in self.submit(prompts, adapters, tokens, **rule)}
        while self.engine.scheduler.sequences:
            seconds, outputs = self.timed_step()
            steps += [seconds] * bool(outputs)
            for output in outputs:
                if output.request_id in answers:
                    answers[output.request_id].append(output.token)
        return Run(list(answers.values()), steps, time.perf_counter() - start)

    @contextlib.contextmanager
    def decoding(self, prompts, adapters):
        """Within it, each prompt is being answered. They take the adapters in turn."""
        adapters = itertools.islice(itertools.cycle(adapters), len(prompts))
        ids = self.submit(prompts, adapters, 180)
        waiting = set(ids)
        while waiting:
            waiting -= {output.request_id for output in self.timed_step()[1]}
        yield
        running = {sequence.request.id for sequence in self.engine.scheduler.running}
        assert running >= set(ids), "some requests ended or were pre-empted meanwhile"
        for request in list(self.engine.scheduler.sequences):
            self.engine.abort(request)
        self.timed_step()

    @torch.inference_mode()
    def peft_seconds(self, prompts, tokens):
        ids, start = torch.tensor(prompts, device=self._device), time.perf_counter()
        self.model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            adapter_names=self.names,
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            do_sample=False,
            pad_token_id=0,
        ).tolist()
        return time.perf_counter() - start

    @torch.inference_mode()
    def peft_logprobs(self, adapter, prompt, tokens):
        """For each of the answer's places, of the whole vocabulary."""
        ids = torch.tensor([prompt + tokens[:-1]], device=self._device)
        names = [adapter or "__base__"]
        logits = self.model(input_ids=ids, adapter_names=names, logits_to_keep=len(tokens)).logits
        return logits[0].float().log_softmax(-1).cpu()

    def _add_like_the_first(self, name):
        """PEFT's `add_adapter` walks every earlier adapter, so that 32 would take minutes."""
        for layer in self._layers.values():
            for by_name in (layer.lora_A, layer.lora_B, layer.lora_dropout, layer.scaling):
                by_name[name] = copy.deepcopy(by_name[self.names[0]])

    def _write(self, name):
        parts = {}
        for module, layer in self._layers.items():
            held = parts[module] = {}
            for part, linear, size in (
                (artifact.LOW_RANK_A, layer.lora_A[name], 1.0),
                (artifact.LOW_RANK_B, layer.lora_B[name], 0.2),
            ):
                # numpy has no bfloat16, so these are values that both half types hold.
                values = torch.randn_like(linear.weight) * size * linear.in_features**-0.5
                values = values.bfloat16().half()
                linear.weight.data, held[part] = values.to(self.dtype), values.cpu().numpy()
        path = self._folder / f"{name}.safetensors"
        artifact.write(artifact.Contents(parts, dict.fromkeys(parts, _SCALE)), path)
        return path
