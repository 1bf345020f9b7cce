"""Tiny random bases and adapters. transformers and PEFT write them, and are their oracle."""

import json
import shutil
import zlib

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
SPECIAL = {"<s>": 256, "</s>": 257, "<pad>": 258}  # below them, a token's id is its byte
VOCAB, EOS = 259, 257
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)
# On a log-probability. The half types round the KV cache.
TOLERANCE = {"float32": 1e-4, "float16": 0.01, "bfloat16": 0.06}


def _randomise(parameters, deviation):
    """Values that bf16 and fp16 hold, so that a narrower dtype loses next to nothing of them."""
    for parameter in parameters:
        centre = 1.0 if parameter.dim() == 1 and parameter.mean() > 0.5 else 0.0
        parameter.data.copy_((torch.randn_like(parameter) * deviation + centre).bfloat16())


def make_base(folder, seed=0, template=TEMPLATE, shard_size="1GB", **overrides):
    torch.manual_seed(seed)
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 72,
        "intermediate_size": 150,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "bos_token_id": 256,
        "eos_token_id": EOS,
        "tie_word_embeddings": False,
    }
    model = LlamaForCausalLM(LlamaConfig(**settings | overrides))
    _randomise(model.parameters(), 0.12)
    model.save_pretrained(folder, max_shard_size=shard_size)
    inner = Tokenizer(models.BPE({text: byte for byte, text in bytes_to_unicode().items()}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(list(SPECIAL))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def make_adapter(base, folder, **lora):
    """Its weights follow from its folder's name."""
    torch.manual_seed(zlib.crc32(folder.name.encode()))
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    model = get_peft_model(LlamaForCausalLM.from_pretrained(base), LoraConfig(**settings | lora))
    _randomise((p for p in model.parameters() if p.requires_grad), 0.08)
    model.save_pretrained(folder)
    return folder


def edited(adapter, folder, config=None, tensors=None, files=None):
    """A copy, with config fields set, its tensors passed through a function, or files replaced."""
    shutil.copytree(adapter, folder)
    if config:
        (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | config))
    if tensors:
        found = {key: value.clone() for key, value in load_file(folder / WEIGHTS).items()}
        save_file(tensors(found), folder / WEIGHTS)
    for name, content in (files or {}).items():
        if content is None:
            (folder / name).unlink()
        else:
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def oracle(base, adapter=None):
    model = LlamaForCausalLM.from_pretrained(base, dtype=torch.float32)
    return (PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


@torch.no_grad()
def distance(model, prompt, tokens, logprobs):
    """How far greedy tokens, and the log-probabilities given for them, are from the oracle's."""
    logits = model(input_ids=torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    expected = logits.log_softmax(-1)
    chosen = expected[range(len(tokens)), tokens]
    errors = torch.maximum((chosen - torch.tensor(logprobs)).abs(), expected.amax(-1) - chosen)
    return errors.max().item()


def token_id(spelling):
    if spelling.startswith("bytes:"):
        return int(spelling[-2:], 16)
    return SPECIAL.get(spelling) or ord(spelling)


def served_distance(client, name, model, prompt=tuple(range(40, 85))):
    """The same, for what an OpenAI endpoint answers under a name."""
    reply = client.completions.create(
        model=name,
        prompt=list(prompt),
        max_tokens=8,
        temperature=0,
        logprobs=0,
        extra_body={"ignore_eos": True},
    )
    answer = reply.choices[0].logprobs
    assert len(answer.tokens) == 8
    return distance(model, list(prompt), list(map(token_id, answer.tokens)), answer.token_logprobs)


def answers_as(client, name, model):
    return served_distance(client, name, model) < TOLERANCE["float32"]
