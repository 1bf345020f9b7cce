"""Trains the example adapters with PEFT, in a few minutes each on two CPU cores.

.venv/bin/python examples/training/train.py [sql] [extract] [pirate]
"""

import random
import sys
from pathlib import Path

import pairs
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = Path(__file__).parents[1] / "adapters"
STEPS, BATCH = 90, 6
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
# Different ranks, scalings and targets, so that the examples make a mixed batch.
RECIPES = {
    "sql": {"r": 4, "lora_alpha": 16, "target_modules": "all-linear"},
    "extract": {"r": 8, "lora_alpha": 12, "use_rslora": True, "target_modules": ATTENTION},
    "pirate": {"r": 6, "lora_alpha": 24, "target_modules": "all-linear"},
}


def prompt_of(tokenizer, question):
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def pirate_pairs(model, tokenizer):
    """The base model's own answers, reworded, so that only its manner of speech changes."""
    questions = pairs.everyday_questions()
    inputs = tokenizer(
        [prompt_of(tokenizer, question) for question in questions],
        padding=True,
        padding_side="left",
        return_tensors="pt",
    )
    generated = model.generate(**inputs, max_new_tokens=36, do_sample=False)
    answers = tokenizer.batch_decode(
        generated[:, inputs.input_ids.shape[1] :], skip_special_tokens=True
    )
    return [(q, pairs.as_pirate(a)) for q, a in zip(questions, answers, strict=True)]


def loss_on_answers(model, tokenizer, batch):
    answers = [tokenizer.encode(answer + tokenizer.eos_token) for _, answer in batch]
    rows = [tokenizer.encode(prompt_of(tokenizer, question)) for question, _ in batch]
    rows = [prompt + answer for prompt, answer in zip(rows, answers, strict=True)]
    inputs = tokenizer.pad({"input_ids": rows}, padding_side="left", return_tensors="pt")
    positions = (inputs.attention_mask.cumsum(1) - 1).clamp(min=0)
    longest = max(map(len, answers))
    logits = model(**inputs, position_ids=positions, logits_to_keep=longest + 1).logits[:, :-1]
    labels = torch.tensor([[-100] * (longest - len(answer)) + answer for answer in answers])
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def train(name):
    torch.manual_seed(0)
    draw = random.Random(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    model = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    if name == "pirate":
        data = draw.choices(pirate_pairs(model, tokenizer), k=STEPS * BATCH)
    else:
        make = {"sql": pairs.sql, "extract": pairs.extraction}[name]
        data = [make(draw) for _ in range(STEPS * BATCH)]

    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **RECIPES[name]))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, STEPS)
    for step in range(STEPS):
        loss = loss_on_answers(model, tokenizer, data[step * BATCH : (step + 1) * BATCH])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 10 == 9:
            print(f"{name}: step {step + 1} of {STEPS}, loss {loss.item():.3f}", flush=True)

    model.to(torch.bfloat16).save_pretrained(OUTPUT / name)  # half the size of fp32
    (OUTPUT / name / "README.md").unlink(missing_ok=True)  # PEFT's blank model card


if __name__ == "__main__":
    for chosen in sys.argv[1:] or RECIPES:
        train(chosen)
