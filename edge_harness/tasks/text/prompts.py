"""Stream the twelve prompts, one at a time."""

import statistics
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from ...sessions.stream import Usage
from ...sessions.text import TextEngine
from .prompt_set import LONG_PROMPT_TOKENS, twelve_prompts

REQUIRED_TOKENS = 128


@dataclass(frozen=True)
class Generation:
    name: str
    prompt_ids: list[int]
    token_ids: list[int] | None
    """None if a server did not return every token id."""
    text: str
    usage: Usage


@dataclass(frozen=True)
class Generations:
    asked_tokens: int
    done: list[Generation]
    too_long: dict[str, int]
    """The prompts that were left out, with the context that each would need."""

    def cut_short(self) -> dict[str, int]:
        """Return the token count of each prompt that got fewer tokens than requested."""
        counts = {
            each.name: each.usage.completion_tokens
            for each in self.done
            if each.usage.count_is_exact or each.usage.finish_reason != "length"
        }
        return {name: count for name, count in counts.items() if count < self.asked_tokens}

    def unverified_reasons(self) -> list[str]:
        """Return the reasons why a server's answers do not prove the criterion."""
        found = []
        if names := ", ".join(each.name for each in self.done if not each.usage.count_is_exact):
            found.append(f"The server's token count is missing or inconsistent for {names}.")
        longest = max((each.usage.prompt_tokens or 0 for each in self.done), default=0)
        if longest <= LONG_PROMPT_TOKENS:
            found.append(
                f"No prompt was seen to have over {LONG_PROMPT_TOKENS} tokens. "
                "Check the server's context length, and give the model's --tokenizer."
            )
        return found

    def to_json(self) -> dict[str, Any]:
        requests = [
            {
                "name": each.name,
                **asdict(each.usage),
                "token_ids": each.token_ids,
                "text": each.text,
            }
            for each in self.done
        ]
        return {"max_tokens": self.asked_tokens, "requests": requests, "left_out": self.too_long}

    def __str__(self) -> str:
        fewest = min((each.usage.completion_tokens for each in self.done), default=0)
        rates = [each.usage.decode_tok_s for each in self.done if each.usage.decode_tok_s]
        speed = f", median {statistics.median(rates):.1f} tok/s" if rates else ""
        return f"{len(self.done)} prompts, at least {fewest} tokens each{speed}"


async def generate_all(engine: TextEngine, max_tokens: int) -> Generations:
    """Generate `max_tokens` greedy tokens for each prompt that fits in the context."""
    done, too_long = [], {}
    # Asking for ids can slow a server down, and only a reference needs them.
    submit = partial(engine.submit, with_ids=bool(engine.route.settings.reference))
    for name, prompt in twelve_prompts(engine.tokenizer).items():
        if (needed := len(prompt) + max_tokens) > engine.max_model_len:
            too_long[name] = needed
            continue
        async with await submit(prompt, max_tokens=max_tokens, ignore_eos=True) as stream:
            await stream.finish()
        done.append(Generation(name, prompt, stream.token_ids, stream.text, stream.usage))
    return Generations(max_tokens, done, too_long)
