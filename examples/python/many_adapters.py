"""One batch, with another adapter for each prompt."""

from pathlib import Path

from lorafleet import Engine

ADAPTERS = Path(__file__).parents[1] / "adapters"
question = [{"role": "user", "content": "How many users are there?"}]

with Engine("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
    engine.add_adapter(name="sql", source=ADAPTERS / "sql")
    engine.add_adapter(name="pirate", source=ADAPTERS / "pirate")

    names = ["sql", "pirate", None]  # None is the base
    answers = engine.generate([question] * 3, adapter=names, temperature=0, max_tokens=24)
    for name, answer in zip(names, answers, strict=True):
        print(f"{name or 'base'}: {answer.text}")
