"""transformers with PEFT's mixed batches: the peer, and the oracle for our answers.

It is a server, so that it can take turns with the others. `engines.Peft` is its client.
"""

import argparse
from pathlib import Path

import torch
import workload
from aiohttp import web
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM


def load(folder):
    """A model that holds all of the workload's adapters, in float32.

    `load_adapter` walks those that are loaded already, and takes minutes over 32. So it reads the
    first, and the others, which have the same settings, are put into its layers.
    """
    first, *others = workload.NAMES
    base = AutoModelForCausalLM.from_pretrained(workload.MODEL, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, folder / first, first)
    layers = {key: layer for key, layer in model.named_modules() if isinstance(layer, LoraLayer)}
    for name in others:
        tensors = load_file(folder / name / "adapter_model.safetensors")
        model.peft_config[name] = model.peft_config[first]
        for key, layer in layers.items():
            layer.lora_A[name] = _linear(tensors[f"{key}.lora_A.weight"])
            layer.lora_B[name] = _linear(tensors[f"{key}.lora_B.weight"])
            layer.lora_dropout[name] = layer.lora_dropout[first]
            layer.scaling[name] = layer.scaling[first]
    return model.eval()


def _linear(weight):
    linear = torch.nn.Linear(1, 1, bias=False)
    linear.weight = torch.nn.Parameter(weight.float(), requires_grad=False)
    return linear


@torch.inference_mode()
def generate(model, calls):
    """One mixed batch, of prompts and answers that each have one length."""
    prompts, length = torch.tensor([call["prompt"] for call in calls]), calls[0]["output_tokens"]
    model.generate(
        input_ids=prompts,
        attention_mask=torch.ones_like(prompts),
        adapter_names=[call["model"] for call in calls],
        min_new_tokens=length,
        max_new_tokens=length,
        do_sample=False,
    )


@torch.inference_mode()
def distance(model, adapter, prompt, tokens, logprobs):
    """How far greedy tokens and their log-probabilities are from PEFT's."""
    ids = torch.tensor([prompt + tokens[:-1]])
    logits = model(input_ids=ids, adapter_names=[adapter], logits_to_keep=len(tokens)).logits[0]
    expected = logits.log_softmax(-1)
    chosen = expected[range(len(tokens)), tokens]
    errors = torch.maximum((chosen - torch.tensor(logprobs)).abs(), expected.amax(-1) - chosen)
    return errors.max().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of the workload's adapters")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    options = parser.parse_args()
    model = load(options.folder)

    async def handle(request):
        if request.path == "/distance":
            return web.json_response(distance(model, **await request.json()))
        if request.path == "/generate":
            generate(model, await request.json())
        return web.Response()

    app = web.Application()
    app.add_routes(
        [web.get("/health", handle), web.post("/distance", handle), web.post("/generate", handle)]
    )
    web.run_app(app, host=options.host, port=options.port)


if __name__ == "__main__":
    main()
