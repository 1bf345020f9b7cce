"""Output tokens a second with n-gram speculation, over those without, in one run.

Two pods take short turns at the same requests, over HTTP and with prefill included. The
adapter has small random weights, so it costs what a trained one does and the base still obeys.
"""

import argparse
import contextlib
import statistics
import tempfile
import uuid
from pathlib import Path

import engines
import httpx
import load
import turns
import workload
from prometheus_client.parser import text_string_to_metric_families
from speculation_tasks import ADDITIONS, EDITS, QUESTIONS
from transformers import AutoConfig, AutoTokenizer

WITHOUT, WITH, ADAPTER, MOST_TOKENS = "without", "with", workload.NAMES[0], 160
WORKLOADS = {  # a title, the prompts, how many run at once, and the temperature
    "edits": ("Edits, one stream", EDITS, 1, 0),
    "additions": ("Additions to code, one stream", ADDITIONS, 1, 0),
    # Sampled, since this base's greedy answers repeat themselves, and these drafts should miss.
    "questions": ("Open questions, one stream", QUESTIONS, 1, 1),
    "three": ("Edits, three at once", EDITS, 3, 0),
}


class Pod(engines.Engine):
    temperature = 0

    def body(self, call, logprobs=False):
        """The salt keeps a round from finding its prompts in the prefix cache."""
        more = {"temperature": self.temperature, "seed": 0, "cache_salt": uuid.uuid4().hex}
        return super().body(call, logprobs) | more

    def call(self, prompt):
        """A call that is as long as the answer, so that none runs past its end token."""
        body = self.body(workload.Call(ADAPTER, prompt, MOST_TOKENS)) | {"ignore_eos": False}
        reply = httpx.post(self.url + self.path, json=body, timeout=600).raise_for_status().json()
        return workload.Call(ADAPTER, prompt, self.count(reply)), reply["choices"][0]["text"]

    def drafted(self):
        """The draft tokens that it has verified, and those that it has accepted."""
        families = text_string_to_metric_families(httpx.get(f"{self.url}/metrics").text)
        values = {sample.name: sample.value for family in families for sample in family.samples}
        return [values[f"vllm:spec_decode_num_{n}_tokens_total"] for n in ("draft", "accepted")]


def prepare(pods, texts):
    """The calls, and how many of them have the same answer from both pods. It warms them up."""
    tokenizer = AutoTokenizer.from_pretrained(workload.MODEL)
    chats = [[{"role": "user", "content": text}] for text in texts]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    calls, answers = zip(*map(pods[WITHOUT].call, prompts), strict=True)
    replies = load.send(pods[WITH], calls, 1)[1]
    pairs = zip(replies, answers, strict=True)
    return calls, sum(reply["choices"][0]["text"] == answer for reply, answer in pairs)


def measure(pods, calls, at_once, count):
    """The cells of a workload's row: both rates, their ratio, and how the drafts fared."""
    before = pods[WITH].drafted()
    rounds = list(turns.rounds(pods, [calls] * count, at_once))
    verified, accepted = (new - old for new, old in zip(pods[WITH].drafted(), before, strict=True))
    return [
        *(f"{statistics.median(one[label] for one in rounds):.1f}" for label in pods),
        turns.ratio(rounds, WITH, WITHOUT),
        f"{accepted / max(1, verified):.0%}",
        f"{accepted / (count * sum(call.output_tokens for call in calls)):.0%}",
    ]


@contextlib.contextmanager
def started(options):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        config = AutoConfig.from_pretrained(workload.MODEL)
        names = workload.write_adapters(folder, config, {ADAPTER: workload.RANK})
        flags = ["--dtype", options.dtype, "--max-model-len", 1024]
        flags += ["--kv-cache-memory-bytes", 1 << 27]
        flags += ["--quantization", options.quantization] if options.quantization else []
        each = {WITHOUT: flags, WITH: [*flags, "--speculative-config", options.speculative_config]}
        yield {
            label: Pod(**vars(stack.enter_context(engines.lorafleet(folder, *given, names=names))))
            for label, given in each.items()
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--speculative-config", default='{"method": "ngram"}', help="as for `lorafleet serve`")
    add("--dtype", default="bfloat16", choices=["float32", "bfloat16", "float16"])
    add("--quantization", choices=["int8"], help="for both pods")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--rounds", type=int, default=3, help="of each workload")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be above 0")
    heads = ["Workload", "Tokens a second without", "With", "Ratio ± standard error"]
    heads += ["Draft tokens accepted", "Output from drafts", "Same answers"]
    with started(options) as pods:
        print(f"| {' | '.join(heads)} |\n{'| --- ' * len(heads)}|")
        for title, texts, at_once, temperature in map(WORKLOADS.get, options.workloads):
            for pod in pods.values():
                pod.temperature = temperature
            calls, same = prepare(pods, texts)
            cells = measure(pods, calls, at_once, options.rounds)
            print(f"| {title} | {' | '.join(cells)} | {same} of {len(calls)} |", flush=True)


if __name__ == "__main__":
    main()
