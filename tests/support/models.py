"""Tiny random bases and adapters. transformers and PEFT write them, and are their oracle."""

import copy
import functools
import json
import re
import shutil
import zlib
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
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
_GEMMA = {"head_dim": 20, "tie_word_embeddings": True}
_SLIDING = {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {  # with all that sets each apart turned on
    "llama": {},
    "mistral": {"sliding_window": 11},
    "ministral": _SLIDING | {"head_dim": 12},
    "qwen2": {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1},
    "qwen3": {"head_dim": 20, "attention_bias": True},
    "gemma": _GEMMA,
    "gemma2": _GEMMA
    | _SLIDING
    | {"query_pre_attn_scalar": 9, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA | _SLIDING | {"query_pre_attn_scalar": 9},
    "phi3": {"sliding_window": 11, "partial_rotary_factor": 0.5},
    "glm": {"head_dim": 12},
    "glm4": {"head_dim": 20},
}
_BOTH = ["embed_tokens", "lm_head"]
FEATURES = {
    "plain": {},
    "dora": {"use_dora": True, "use_rslora": True, "lora_alpha": 2},
    "lora-bias": {"lora_bias": True, "target_modules": ["q_proj", "v_proj"]},
    "biases": {"bias": "all", "use_dora": True, "target_modules": ["k_proj"]},
    "head": {"target_modules": ["lm_head"]},
    "embedding": {"target_modules": ["embed_tokens"]},
    "dora-on-both": {"target_modules": _BOTH, "use_dora": True},
    "lora-kept-tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "tied-at-its-own-rank": {
        "target_modules": ["embed_tokens"],
        "ensure_weight_tying": True,
        "rank_pattern": {"embed_tokens": 7},
    },
    "saved-embedding": {"modules_to_save": ["embed_tokens"]},
    "saved-kept-tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "saved-norms": {"modules_to_save": ["norm", "q_norm", "post_attention_layernorm"]},
    "saved-linears": {"modules_to_save": ["k_proj", "1.mlp"]},
    "tokens": {"trainable_token_indices": [200, 5, 7]},
    "head-tokens": {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [9, 200]}},
    "grown": {"vocab_size": 300, "modules_to_save": _BOTH},
    "grown-tokens": {"vocab_size": 290, "trainable_token_indices": [288, 289]},
    "grown-dora": {"vocab_size": 280, "target_modules": _BOTH, "use_dora": True},
    "shrunk": {"vocab_size": VOCAB + 2, "target_modules": _BOTH},
}


def randomise(parameters, deviation):
    """Values that bf16 and fp16 hold, so that a narrower dtype loses next to nothing of them."""
    for parameter in parameters:
        centre = 1.0 if parameter.dim() == 1 and parameter.mean() > 0.5 else 0.0
        parameter.data.copy_((torch.randn_like(parameter) * deviation + centre).bfloat16())


def make_config(family="llama", **overrides):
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
        "pad_token_id": 258,
        "tie_word_embeddings": False,
    }
    return AutoConfig.for_model(family, **settings | FAMILIES.get(family, {}) | overrides)


def make_base(folder, seed=0, template=TEMPLATE, shard_size="1GB", **overrides):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(make_config(**overrides))
    randomise(model.parameters(), 0.12)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return save_tokenizer(folder, template)


def save_tokenizer(folder, template=TEMPLATE):
    inner = Tokenizer(models.BPE({text: byte for byte, text in bytes_to_unicode().items()}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(list(SPECIAL))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def make_adapter(base, folder, vocab_size=None, **lora):
    """Its weights follow from its folder's name. `base` is a folder or a model."""
    torch.manual_seed(zlib.crc32(folder.name.encode()))
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    model = base if isinstance(base, torch.nn.Module) else _load(base, vocab_size)
    model = get_peft_model(model, LoraConfig(**settings | lora))
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            start = 0 if re.search(r"lora_(embedding_)?[AB]", name) else parameter.data
            parameter.data.copy_((start + torch.randn_like(parameter) * 0.08).bfloat16())
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "README.md").write_text("---\ntags: []\n---\n")  # PEFT's own card is slow to render
    model.save_pretrained(folder)
    return folder


def make_chatty_adapter(base, folder):
    """With tokens, a chat template and a stop token of its own. Also returns its tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"eos_token": "<end>", "additional_special_tokens": ["<turn>"]})
    tokenizer.add_tokens(["pirate"])
    tokenizer.chat_template = (
        "{% for m in messages %}<turn>{{ m.content }}{{ eos_token }}{% endfor %}<turn>"
    )
    make_adapter(base, folder, vocab_size=len(tokenizer), modules_to_save=_BOTH)
    tokenizer.save_pretrained(folder)
    return folder, tokenizer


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


def _read(base):
    # Only eager attention has Gemma 2's cap.
    return AutoModelForCausalLM.from_pretrained(
        base, dtype=torch.float32, attn_implementation="eager"
    )


@functools.lru_cache(32)
def _read_once(base, _files):
    return _read(base)


def _fresh(base):
    """A tiny base of `FAMILIES` is copied, in a fraction of the time that reading it takes."""
    config = Path(base, "config.json")
    saved = json.loads(config.read_text()) if config.exists() else {}
    if saved.get("model_type") not in FAMILIES or "quantization_config" in saved:
        return _read(base)
    files = filter(Path.is_file, Path(base).iterdir())  # which a test may have edited since
    sums = frozenset((path.name, zlib.crc32(path.read_bytes())) for path in files)
    return copy.deepcopy(_read_once(base, sums))


def _load(base, vocab_size=None):
    model = _fresh(base)
    if vocab_size:
        old = model.config.vocab_size
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            randomise([layer.weight[old:]], 0.12)
    return model


def oracle(base, adapter=None, vocab_size=None):
    model = _load(base, vocab_size)
    return (PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


def distance(model, prompt, tokens, logprobs):
    """How far greedy tokens, and the log-probabilities given for them, are from the oracle's."""
    return errors(model, prompt, tokens, logprobs).max().item()


@torch.no_grad()
def errors(model, prompt, tokens, logprobs):
    """The same for each token."""
    logits = model(input_ids=torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    expected = logits.log_softmax(-1)
    chosen = expected[range(len(tokens)), tokens]
    return torch.maximum((chosen - torch.tensor(logprobs)).abs(), expected.amax(-1) - chosen)


def token_id(spelling):
    if spelling.startswith("bytes:"):
        return int(spelling[-2:], 16)
    return SPECIAL.get(spelling) or ord(spelling)


def set_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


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
