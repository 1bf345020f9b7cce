"""An answer that follows a JSON schema, printed as it comes."""

import asyncio

from lorafleet import Engine

question = [{"role": "user", "content": "Which city is the capital of France? Answer in JSON."}]
schema = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}},
    "required": ["city"],
    "additionalProperties": False,
}


async def main(engine: Engine) -> None:
    async for part in engine.stream_async([question], json_schema=schema, temperature=0):
        print(part.text, end="", flush=True)
    print()


with Engine("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
    asyncio.run(main(engine))
