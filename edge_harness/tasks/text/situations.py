"""The requests that the criteria make besides the twelve prompts, kept for parity to compare."""

from dataclasses import dataclass, field
from enum import StrEnum

from ...sessions.stream import TokenStream
from ...sessions.text import TextEngine
from .prompts import Generation

SHORT_REQUEST_TOKENS = 16


class Situation(StrEnum):
    """A condition under which a backend can give wrong tokens, though a single request is right."""

    ALONE = "before_cancel"
    CANCELLED = "cancelled"
    BESIDE_CANCEL = "beside_cancel"
    AFTER_CANCEL = "after_cancel"
    CONCURRENT = "concurrent"
    SLOW_CONSUMER = "slow_consumer"
    PREFILL_CHUNK = "prefill_chunk"
    SLIDING_WINDOW = "sliding_window"
    ROPE_SWITCH = "rope_switch"
    AFTER_RESTART = "after_restart"
    END_OF_CONTEXT = "end_of_context"


@dataclass
class SituationLog:
    """The tokens that one case generated in each situation."""

    done: dict[Situation, list[Generation]] = field(default_factory=dict)
    not_exercised: dict[Situation, str] = field(default_factory=dict)
    """The situations that the harness could not create, each with the reason."""
    cut_short: list[str] = field(default_factory=list)
    """A description of each request that was not cancelled, but got too few tokens."""

    def uncancelled(self) -> list[Generation]:
        """Return the requests that were read to their end."""
        kept = (it for situation, it in self.done.items() if situation is not Situation.CANCELLED)
        return [each for requests in kept for each in requests]

    def add(self, situation: Situation, stream: TokenStream, prompt: list[int]) -> None:
        """Keep the tokens of a request that has ended. An exact repeat is kept only once."""
        usage, kept = stream.usage, self.done.setdefault(situation, [])
        name = f"{situation} ({len(prompt)}-token prompt)"
        if not stream.epoch and usage.completion_tokens < stream.max_tokens:
            self.cut_short.append(f"{name} got {usage.completion_tokens} of {stream.max_tokens}")
        seen = (prompt, stream.token_ids, stream.text)
        if all(seen != (each.prompt_ids, each.token_ids, each.text) for each in kept):
            kept.append(Generation(name, *seen, usage, may_repeat=False))

    async def finish(self, situation: Situation, stream: TokenStream, prompt: list[int]) -> None:
        """Read a request to its end, and keep its tokens."""
        async with stream:
            await stream.finish()
        self.add(situation, stream, prompt)


async def submit_greedy(
    engine: TextEngine, prompt: list[int], tokens: int = SHORT_REQUEST_TOKENS
) -> TokenStream:
    """Start a request whose tokens a reference can check."""
    # Asking for ids can slow a server down, and only a reference needs them.
    with_ids = bool(engine.route.settings.reference)
    return await engine.submit(prompt, max_tokens=tokens, ignore_eos=True, with_ids=with_ids)
