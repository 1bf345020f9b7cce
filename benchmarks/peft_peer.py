"""transformers with PEFT's mixed batches: the peer, and the oracle for our answers."""

import time

import torch
import workload


@torch.inference_mode()
def tokens_per_second(model, calls):
    start = time.perf_counter()
    for first in range(0, len(calls), workload.CONCURRENCY):
        batch = calls[first : first + workload.CONCURRENCY]
        prompts = torch.tensor([call.prompt for call in batch])
        model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            adapter_names=[call.model for call in batch],
            min_new_tokens=batch[0].output_tokens,
            max_new_tokens=batch[0].output_tokens,
            do_sample=False,
        )
    return sum(call.output_tokens for call in calls) / (time.perf_counter() - start)


@torch.inference_mode()
def distance(model, adapter, prompt, tokens, logprobs):
    """How far greedy tokens and their log-probabilities are from PEFT's."""
    ids = torch.tensor([prompt + tokens[:-1]])
    logits = model(input_ids=ids, adapter_names=[adapter], logits_to_keep=len(tokens)).logits[0]
    expected = logits.log_softmax(-1)
    chosen = expected[range(len(tokens)), tokens]
    errors = torch.maximum((chosen - torch.tensor(logprobs)).abs(), expected.amax(-1) - chosen)
    return errors.max().item()
