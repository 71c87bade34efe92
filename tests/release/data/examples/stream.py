"""Stream the first line of an answer, and say where it was computed."""

import asyncio
import sys

from edge_harness import open_engine


async def answer(question: str) -> None:
    async with open_engine(route="small-context") as engine:
        chat = [{"role": "user", "content": question}]
        async with await engine.submit(chat, max_tokens=64) as stream:
            async for event in stream:
                print(event.text, end="", flush=True)
                if "\n" in event.text:
                    break  # Leaving the block cancels the request.
        print(f"\n{stream.usage.completion_tokens} tokens; {engine.placement}")


asyncio.run(answer(sys.argv[1]))
