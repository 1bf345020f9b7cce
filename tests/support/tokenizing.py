"""Small real tokenizers, and adapters around them whose bytes follow from no random stream."""

import argparse
import difflib
import functools
import inspect
import io
import json

import numpy as np
import sentencepiece
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from lorafleet_adapters import artifact
from lorafleet_adapters.reading import tokenizer as reading
from lorafleet_server import description
from lorafleet_server.models.spec import ModelSpec
from lorafleet_server.text.tokenization import tokenizer as serving

SIZE, ROWS = 400, 416  # the model has spare rows, as Qwen has
MARKS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|spare|>"]
CORPORA = [inspect.getsource(module)[:20_000] for module in (argparse, difflib)]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SPEC = ModelSpec(
    vocab_size=ROWS,
    default_context=1,
    longest_context=1,
    checkpoint_dtype="float32",
    linears={"layers.0.self_attn.q_proj": [4, 4], "lm_head": [ROWS, 4]},
    other_weights={"embed_tokens": [ROWS, 4]},
    biases=[],
    tied_head=False,
)
_NAMED = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "chat_template": CHATML}


def byte_level(corpus=0, marks=MARKS, size=SIZE):
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"vocab_size": size, "special_tokens": marks, "show_progress": False}
    inner.train_from_iterator(
        [CORPORA[corpus]], trainers.BpeTrainer(initial_alphabet=alphabet, **options)
    )
    return PreTrainedTokenizerFast(tokenizer_object=inner, **_NAMED)


@functools.cache
def sentence_pieces(corpus=0):
    """A tokenizer.model."""
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPORA[corpus].splitlines()),
        model_writer=written,
        vocab_size=SIZE,
        model_type="bpe",
        byte_fallback=True,
        control_symbols=MARKS[3:],
        normalization_rule_name="identity",
        minloglevel=2,
        num_threads=1,
    )
    return written.getvalue()


def _pieces(corpus):
    plain = sentencepiece.SentencePieceProcessor(model_proto=sentence_pieces(corpus))
    return {plain.id_to_piece(number): number for number in range(SIZE)}


def llama(corpus=0, **settings):
    vocab = _pieces(corpus)
    settings = _NAMED | {"extra_special_tokens": MARKS[3:], "add_bos_token": True} | settings
    return LlamaTokenizer(vocab=vocab, merges=generate_merges(vocab), **settings)


def unigram(corpus=0):
    inner = Tokenizer(models.Unigram([(p, -i / 9) for p, i in _pieces(corpus).items()], 0, True))
    inner.normalizer, inner.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    inner.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    inner.add_special_tokens(MARKS)
    return PreTrainedTokenizerFast(tokenizer_object=inner, **_NAMED)


class Base:
    """A pod's tokenizer and its description, for a model of one layer that has no weights."""

    def __init__(self, folder, tokenizer=None, flag=None, model_type="llama"):
        if tokenizer:
            tokenizer.save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
        self.folder, self.tokenizer = folder, serving.Tokenizer(folder, flag)
        self.description = description.describe_spec("base", "base", "", _SPEC, self.tokenizer)

    def text_of(self, folder):
        return reading.read(folder, self.description, ROWS, [])

    def serving(self, folder):
        """The tokenizer for the adapter in that folder, by way of an artifact's file."""
        path, norm = folder / "artifact", {"norm": {artifact.REPLACE: np.ones(3, np.float16)}}
        artifact.write(artifact.Contents(norm, {}, text=self.text_of(folder)), path)
        return self.tokenizer.for_adapter(artifact.read_header(path).text)


def adapter(folder, tokenizer=None, files=(), **config):
    folder.mkdir()
    config |= {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    key, values = "base_model.model.model.layers.0.self_attn.q_proj", np.arange(8, dtype=np.float32)
    tensors = {
        f"{key}.lora_A.weight": values.reshape(2, 4),
        f"{key}.lora_B.weight": values.reshape(4, 2),
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    if tokenizer:
        tokenizer.save_pretrained(folder)
    for name, content in dict(files).items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder
