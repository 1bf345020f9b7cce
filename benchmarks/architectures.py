"""Compares lorafleet with PEFT on a tiny random model of every causal type in transformers.

The base and two adapters share a batch. Every log-probability of the prompts and of the decoded
tokens is compared, in float32. Each type runs in a forked process, with limits on time and memory.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import peft
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from lorafleet_adapters.refusal import Refusal
from lorafleet_server.models.spec import ModelError
from support import engines, models, tiny_models

EXACT, REFUSED, WRONG = "exact", "refused", "WRONG"
NOT_BUILT, NO_ORACLE = "not built", "PEFT cannot run it"
TOLERANCE = models.TOLERANCE["float32"]
LEAST_EFFECT = 100 * TOLERANCE  # of an adapter, so that leaving it out cannot pass
ADAPTERS = {"first": {}, "second": {"r": 3, "lora_alpha": 5, "use_rslora": True}}
# Of different lengths, across a KV block and beyond every window.
PROMPTS = {
    None: engines.prompt(0, 14),
    "first": engines.prompt(1, 35),
    "second": engines.prompt(2, 19),
}
NEW_TOKENS = 4
# Tried in order, where PEFT will not take all at once. It refuses Mamba's `out_proj`, and
# fails on subclasses of `Linear` that return something else.
TARGETS = {
    "": {},
    "not on out_proj": {"exclude_modules": ["out_proj"]},
    "not on router or o_a_proj": {"exclude_modules": ["router", "o_a_proj"]},
    "not on experts": {"experts": False},
}
SECONDS, MEMORY_BYTES = 180, 4 << 30


def check(model_type, folder, settings, on_failure):
    """A verdict and its detail. `on_failure` is told what a crash would mean from then on."""
    on_failure(NOT_BUILT)
    base = tiny_models.make_base(folder / "base", model_type)
    on_failure(NO_ORACLE)
    oracles, note = make_oracles(base, folder)
    on_failure(WRONG)
    try:
        way, answers = ask(base, folder, settings)
    except (ModelError, Refusal) as refusal:
        return REFUSED, str(refusal)
    errors = {name or "base": error_of(answers[name], oracles[name]) for name in PROMPTS}
    if not all(error <= TOLERANCE for error in errors.values()):
        # Until it is merged, PEFT ignores the LoRA of a layer whose `.weight` is read directly.
        for name in ADAPTERS:
            merged = error_of(answers[name], oracles[name].merge_and_unload())
            errors[name] = min(errors[name], merged)
        note = ", ".join(filter(None, (note, "as PEFT after a merge")))
    if all(error <= TOLERANCE for error in errors.values()):
        return EXACT, ", ".join(filter(None, (way, f"within {max(errors.values()):.0e}", note)))
    return WRONG, ", ".join([way, *(f"{name} by {error:.1e}" for name, error in errors.items())])


def make_oracles(base, folder):
    """Saves the adapters. Returns PEFT's model for each, and a note of any modules left out."""
    plain = tiny_models.load(base)
    probe = PROMPTS["second"]
    unadapted, failures = logprobs(plain, probe), []
    for note, targets in TARGETS.items():
        try:
            oracles = {None: plain}
            for name, lora in ADAPTERS.items():
                # The model that saved it, since PEFT drops some tensors as it loads them back.
                oracles[name] = tiny_models.make_adapter(base, folder / name, **lora, **targets)
                effect = (logprobs(oracles[name], probe) - unadapted).abs().max()
                if not effect > LEAST_EFFECT:
                    raise ValueError(f"an adapter moves log-probabilities by only {effect:.1e}")
            return oracles, note
        except Exception as error:
            failures.append(error)
    raise failures[0]


def ask(base, folder, settings):
    """Which implementation ran, and its answer to each prompt."""
    driver = engines.Driver(base, threads=1, **settings)
    for name in ADAPTERS:
        driver.bring_in(driver.add(folder / name))  # or the first request would run alone
    every = driver.engine.limits.vocab_size
    sampling = {"max_tokens": NEW_TOKENS, "logprobs": every, "prompt_logprobs": every}
    answers = {name: driver.submit(prompt, name, **sampling) for name, prompt in PROMPTS.items()}
    driver.finish()
    for answer in answers.values():
        if answer.error:
            raise answer.error
    return driver.engine.model.implementation, answers


def error_of(answer, oracle):
    """The largest difference in any log-probability, after each token that has a successor."""
    tokens = [*answer.outputs[0].prompt_logprobs[1:], *(output.token for output in answer.outputs)]
    ours = torch.tensor([[value for _, value in sorted(token.alternatives)] for token in tokens])
    assert len(ours) == len(answer.prompt) - 1 + NEW_TOKENS
    prompt = logprobs(oracle, answer.prompt)
    new = [logprobs(oracle, answer.prompt + answer.tokens[:n])[-1:] for n in range(1, NEW_TOKENS)]
    error = distance(ours, torch.cat([prompt, *new]))
    if error > TOLERANCE >= distance(ours[: len(prompt)], prompt):
        # A few classes decode differently with a cache than without. Either answer will do.
        return min(error, distance(ours, torch.cat([prompt[:-1], generated(oracle, answer)])))
    return error


def distance(ours, expected):
    return (ours - expected).where(ours != expected, 0).abs().max().item()  # -inf equals -inf


def generated(model, answer):
    """The log-probabilities that `generate` computes when it is held to the answer's tokens."""
    whole = answer.prompt + answer.tokens
    output = model.generate(
        input_ids=torch.tensor([answer.prompt]),
        max_new_tokens=NEW_TOKENS,
        prefix_allowed_tokens_fn=lambda _, so_far: [whole[len(so_far)]],
        do_sample=False,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(output.logits).log_softmax(-1)


@torch.no_grad()
def logprobs(model, tokens):
    logits = model(input_ids=torch.tensor([tokens]), use_cache=False).logits
    return logits[0].log_softmax(-1)


def check_apart(model_type, options):
    """`check` in a child process, which may crash or be killed."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        child = context.Process(target=_child, args=(model_type, Path(folder), options, sender))
        child.start()
        sender.close()
        verdict, detail = NOT_BUILT, None
        try:
            while detail is None and receiver.poll(SECONDS):
                verdict, detail = receiver.recv()
        except EOFError:
            child.join()
            detail = f"its process ended with code {child.exitcode}"
        finally:
            child.kill()
            child.join()
    return verdict, detail or f"no result in {SECONDS} s"


def _child(model_type, folder, options, sender):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    verdicts = []

    def on_failure(verdict):
        verdicts.append(verdict)
        sender.send((verdict, None))

    settings = {"model_impl": options.model_impl} if options.model_impl else {}
    try:
        sender.send(check(model_type, folder, settings, on_failure))
    except Exception as error:
        if options.verbose:
            traceback.print_exc()
        sender.send((verdicts[-1], f"{type(error).__name__}: {error}"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="model types, such as gpt2; by default, all")
    parser.add_argument("--model-impl", help="as for `lorafleet serve`")
    parser.add_argument("--verbose", action="store_true", help="print tracebacks and whole reasons")
    options = parser.parse_args()
    if unknown := sorted(set(options.types) - set(tiny_models.TYPES)):
        parser.error(f"transformers has no causal model of type {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # a thread pool does not survive a fork

    counts = Counter()
    for model_type in options.types or tiny_models.TYPES:
        verdict, detail = check_apart(model_type, options)
        counts[verdict] += 1
        detail = detail if options.verbose else " ".join(detail.split())[:200]
        print(f"{model_type:26}{verdict}: {detail}", flush=True)
    runnable = counts[EXACT] + counts[REFUSED] + counts[WRONG]
    print(
        f"\ntransformers {transformers.__version__}, PEFT {peft.__version__}: "
        f"{counts.total()} types, of which {counts[NOT_BUILT]} were not built and PEFT cannot run "
        f"{counts[NO_ORACLE]}.\nOf the other {runnable}: {counts[EXACT]} exact "
        f"({counts[EXACT] / max(1, runnable):.1%}), {counts[REFUSED]} refused, "
        f"{counts[WRONG]} wrong."
    )
    return 1 if counts[WRONG] else 0


if __name__ == "__main__":
    sys.exit(main())
