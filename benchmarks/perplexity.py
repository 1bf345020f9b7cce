"""What `--quantization int8` costs in perplexity, over float32's, as a server scores a text."""

import argparse
import math
import random
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import engines
import httpx
import turns
import workload
from transformers import AutoTokenizer

SERVERS = {
    "float32": ["--dtype", "float32"],  # the first is the reference
    "bfloat16": ["--dtype", "bfloat16"],
    "int8": ["--quantization", "int8"],
}
PASSAGE_TOKENS = 512


def passages(text, tokenizer, count):
    """Passages that do not overlap, from all over the text."""
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    starts = range(0, len(ids) - PASSAGE_TOKENS + 1, PASSAGE_TOKENS)
    chosen = random.Random(0).sample(starts, min(count, len(starts)))
    return [ids[start : start + PASSAGE_TOKENS] for start in chosen]


def loss(engine, passage):
    """The mean negative log-probability of the tokens after the first."""
    body = {"model": "base", "prompt": passage, "max_tokens": 0, "echo": True, "logprobs": 0}
    reply = httpx.post(engine.url + engine.path, json=body, timeout=1800).raise_for_status()
    return -statistics.mean(reply.json()["choices"][0]["logprobs"]["token_logprobs"][1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="texts to score beside Python's manual")
    parser.add_argument("--model", default=workload.MODEL)
    parser.add_argument("--passages", type=int, default=16, help="of 512 tokens, from each text")
    options = parser.parse_args()

    # The language reference, as `help()` shows it. Some topics repeat others' paragraphs.
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    texts = {"Python's manual": "\n\n".join(dict.fromkeys(paragraphs))}
    texts |= {file.name: file.read_text("utf-8") for file in options.files}
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    samples = {name: passages(text, tokenizer, options.passages) for name, text in texts.items()}
    if short := [name for name, sample in samples.items() if len(sample) < 2]:
        parser.error(
            f"an error needs 2 passages of {PASSAGE_TOKENS} tokens, and {short[0]} has fewer"
        )

    print("| Server | Text | Tokens | Perplexity | Over float32's ± standard error |")
    print("| --- | --- | --- | --- | --- |")
    results = {name: [{} for _ in sample] for name, sample in samples.items()}
    for label, flags in SERVERS.items():
        with engines.lorafleet(None, *flags, names=(), model=options.model) as engine:
            for name, sample in samples.items():
                for result, passage in zip(results[name], sample, strict=True):
                    result[label] = math.exp(loss(engine, passage))
                whole = statistics.geometric_mean(result[label] for result in results[name])
                ratio = turns.ratio(results[name], label, "float32")
                tokens = len(sample) * (PASSAGE_TOKENS - 1)
                print(f"| {label} | {name} | {tokens:,} | {whole:.3f} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
