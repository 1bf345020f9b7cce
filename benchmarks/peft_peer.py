"""transformers with PEFT's mixed batches: the peer, and the oracle for our answers.

It is a server, so that it can take turns with the others. `engines.Peft` is its client.
"""

import argparse
from pathlib import Path

import torch
import workload
from aiohttp import web
from peft import PeftModel, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM


class Mixed:
    """A model that holds all of the adapters, in float32, and runs them in one batch."""

    without_gradients = torch.inference_mode

    def __init__(self, model, tensors):
        """`load_adapter` walks those that are loaded already, and takes minutes over 32.

        So `model` has the first, and the others, which have the same settings, go into its layers.
        """
        self.model = model
        first, *others = tensors
        layers = {key: one for key, one in model.named_modules() if isinstance(one, LoraLayer)}
        for name in others:
            model.peft_config[name] = model.peft_config[first]
            for key, layer in layers.items():
                layer.lora_A[name] = _linear(tensors[name][f"{key}.lora_A.weight"])
                layer.lora_B[name] = _linear(tensors[name][f"{key}.lora_B.weight"])
                layer.lora_dropout[name] = layer.lora_dropout[first]
                layer.scaling[name] = layer.scaling[first]

    def logits(self, adapter, **inputs):
        return self.model(**inputs, adapter_names=[adapter]).logits

    def generate(self, calls):
        _generate(self.model, calls, adapter_names=[call["model"] for call in calls])


class Merged:
    """PEFT cannot mix adapters on experts in a batch, so it serves one at a time.

    Unmerged, it would add the adapter to every expert's weights again for each token.
    """

    without_gradients = torch.no_grad  # its weights change

    def __init__(self, model, tensors):
        self.model, self._tensors = model, tensors

    def logits(self, adapter, **inputs):
        self._load(adapter)
        return self.model(**inputs).logits

    def generate(self, calls):
        for call in calls:
            self._load(call["model"])
            self.model.merge_adapter()
            _generate(self.model, [call])
            self.model.unmerge_adapter()

    def _load(self, adapter):
        set_peft_model_state_dict(self.model, self._tensors[adapter], self.model.active_adapter)


def load(base, folder, names):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = PeftModel.from_pretrained(model, folder / names[0], names[0]).eval()
    tensors = {name: load_file(folder / name / "adapter_model.safetensors") for name in names}
    return (Merged if model.peft_config[names[0]].target_parameters else Mixed)(model, tensors)


def _linear(weight):
    linear = torch.nn.Linear(1, 1, bias=False)
    linear.weight = torch.nn.Parameter(weight.float(), requires_grad=False)
    return linear


def _generate(model, calls, **options):
    """One batch, of prompts and answers that each have one length."""
    prompts, length = torch.tensor([call["prompt"] for call in calls]), calls[0]["output_tokens"]
    model.generate(
        input_ids=prompts,
        attention_mask=torch.ones_like(prompts),
        min_new_tokens=length,
        max_new_tokens=length,
        do_sample=False,
        **options,
    )


def distance(peer, adapter, prompt, tokens, logprobs, is_greedy):
    """How far the log-probabilities are from PEFT's, and if `is_greedy` the choice of tokens."""
    ids = torch.tensor([prompt + tokens[:-1]])
    logits = peer.logits(adapter, input_ids=ids, logits_to_keep=len(tokens))[0]
    expected = logits.log_softmax(-1)
    chosen = expected[range(len(tokens)), tokens]
    errors = (chosen - torch.tensor(logprobs)).abs()
    if is_greedy:
        errors = torch.maximum(errors, expected.amax(-1) - chosen)
    return errors.max().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of the workload's adapters")
    parser.add_argument("--model", default=workload.MODEL)
    parser.add_argument("--names", nargs="+", default=workload.NAMES, help="of those to load")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    options = parser.parse_args()
    peer = load(options.model, options.folder, options.names)

    async def handle(request):
        body = await request.json() if request.method == "POST" else None
        with peer.without_gradients():
            if request.path == "/distance":
                return web.json_response(distance(peer, **body))
            if request.path == "/generate":
                peer.generate(body)
        return web.Response()

    app = web.Application()
    app.add_routes(
        [web.get("/health", handle), web.post("/distance", handle), web.post("/generate", handle)]
    )
    web.run_app(app, host=options.host, port=options.port)


if __name__ == "__main__":
    main()
