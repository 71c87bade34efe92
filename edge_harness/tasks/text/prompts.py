"""Stream the twelve prompts, one at a time."""

import itertools
import statistics
from collections import Counter
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from ...sessions.stream import Usage
from ...sessions.text import TextEngine
from .prompt_set import ENDLESS_TEXT, LONG_PROMPT_TOKENS, twelve_prompts

REQUIRED_TOKENS = 128


@dataclass(frozen=True)
class Generation:
    name: str
    prompt_ids: list[int]
    token_ids: list[int] | None
    """None if a server did not return every token id."""
    text: str
    usage: Usage
    may_repeat: bool = True
    """False if a new request with `prompt_ids` would not test the same thing."""
    continues: str | None = None
    """The name of the prompt, if this request continues an answer that the model ended early."""


@dataclass(frozen=True)
class Generations:
    asked_tokens: int
    done: list[Generation]
    too_long: dict[str, int]
    """The prompts that were left out, with the context that each would need."""
    shortened: dict[str, int] = field(default_factory=dict)
    """The prompts that were cut to the model's own limit, with the length that each was cut to."""
    are_few: bool = False
    """Whether these are a few answers of any length, to which no limit on a mean applies."""

    def counts(self) -> Counter[str]:
        """Return the tokens that each prompt got, including its continuations."""
        counts: Counter[str] = Counter()
        for each in self.done:
            counts[each.continues or each.name] += each.usage.completion_tokens
        return counts

    def cut_short(self) -> dict[str, int]:
        """Return the token count of each prompt that got fewer tokens than requested."""
        unsure = {it.continues or it.name for it in self.done if it.usage.may_have_more_tokens}
        return {
            name: count
            for name, count in self.counts().items()
            if count < self.asked_tokens and name not in {*unsure, *self.too_long}
        }

    @property
    def continued(self) -> set[str]:
        """The prompts whose answers took several requests."""
        return {each.continues for each in self.done if each.continues}

    def unverified_reasons(self) -> list[str]:
        """Return the reasons why a server's answers do not prove the criterion."""
        found = []
        if inexact := [each for each in self.done if not each.usage.count_is_exact]:
            names, why = ", ".join(each.name for each in inexact), inexact[0].usage.why_untimed
            found.append(f"The server's token count is missing or inconsistent for {names}. {why}")
        if self.continued == self.counts().keys() and self.done:
            found.append(
                f"The server ended every answer before {self.asked_tokens} tokens. Check its stop "
                "strings, and any limit on the length of its answers."
            )
        longest = max((each.usage.prompt_tokens or 0 for each in self.done), default=0)
        expected = min(self.shortened.values(), default=LONG_PROMPT_TOKENS + 1)
        if longest < expected:
            found.append(
                f"No prompt was seen to have over {expected - 1} tokens. "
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
        return {
            "max_tokens": self.asked_tokens,
            "requests": requests,
            "left_out": self.too_long,
            "shortened": self.shortened,
        }

    def __str__(self) -> str:
        counts = self.counts()
        fewest = min(counts.values(), default=0)
        rates = [each.usage.decode_tok_s for each in self.done if each.usage.decode_tok_s]
        speed = f", median {statistics.median(rates):.1f} tok/s" if rates else ""
        cut = "".join(
            f"\n{name} was cut to {length} tokens, to fit the model's own limit"
            for name, length in self.shortened.items()
        )
        if self.continued:
            cut += f"\n{len(self.continued)} answers ended at end-of-text, and were continued"
        return f"{len(counts)} prompts, at least {fewest} tokens each{speed}{cut}"


async def generate_all(engine: TextEngine, max_tokens: int, model_limit: int | None) -> Generations:
    """Generate `max_tokens` greedy tokens for each prompt that fits in the context.

    A prompt that is too long for the model itself (`model_limit`) is cut to fit. If the backend
    cannot ignore end-of-text, further requests continue each answer that ends early.
    """
    done, too_long, shortened = [], {}, {}
    model_limit = model_limit if engine.tokenizer.is_exact else None
    # Asking for ids can slow a server down, and only a reference needs them.
    submit = partial(engine.submit, with_ids=bool(engine.route.settings.reference))
    for name, prompt in twelve_prompts(engine.tokenizer).items():
        if model_limit and max_tokens < model_limit < len(prompt) + REQUIRED_TOKENS:
            prompt = _without_middle(prompt, model_limit - max_tokens)
            shortened[name] = len(prompt)
        missing = max_tokens
        for part in itertools.count(1):
            if (needed := len(prompt) + missing) > engine.max_model_len:
                too_long[name] = needed
                shortened.pop(name, None)
                break
            async with await submit(prompt, max_tokens=missing, ignore_eos=True) as stream:
                await stream.finish()
            title, continues = (name, None) if part == 1 else (f"{name}, part {part}", name)
            usage = stream.usage
            done.append(
                Generation(title, prompt, stream.token_ids, stream.text, usage, continues=continues)
            )
            missing -= usage.completion_tokens
            has_ended_early = missing > 0 and usage.finish_reason == "stop"
            is_stuck = part > 1 and not usage.completion_tokens
            if is_stuck or not (has_ended_early and engine.stops_at_end_of_text):
                break
            text = engine.tokenizer.as_prompt(prompt) + stream.text + ENDLESS_TEXT
            prompt = engine.tokenizer.encode(text)
    return Generations(max_tokens, done, too_long, shortened)


def has_read(usage: Usage, tokens: int) -> bool:
    """Return whether the prompt had `tokens` tokens. Some servers do not count cached tokens."""
    read = usage.prompt_tokens or 0
    return tokens in (read, read + (usage.cached_tokens or 0))


def _without_middle(prompt: list[int], length: int) -> list[int]:
    """Cut a prompt to `length` tokens, keeping both ends of its chat template."""
    excess = max(0, len(prompt) - length)
    return prompt[: length // 2] + prompt[length // 2 + excess :]
