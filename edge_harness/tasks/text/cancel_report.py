"""What is seen of a cancel, on a worker or on a server."""

from dataclasses import dataclass

from ...backends.server.streaming.stream import ServerStream
from ...errors import Unverified
from ...sessions.stream import TokenStream
from ...sessions.text import Engine

SMALL_REQUEST_TOKENS = 16
QUIET_S = 0.25
QUIET_CORES = 0.2

_MOST_TOKENS = 4096
_FEWEST_TOKENS = 64
_NEIGHBOUR_S = 1.0

Stream = TokenStream | ServerStream


@dataclass(frozen=True)
class Companion:
    """Another request, which the cancel must not harm."""

    asked_tokens: int
    tokens: int
    finish_reason: str

    @property
    def is_whole(self) -> bool:
        return self.tokens == self.asked_tokens and self.finish_reason == "length"


@dataclass(frozen=True)
class Cancellation:
    asked_tokens: int
    delivered_tokens: int
    dropped_tokens: int
    late_tokens: int
    """Tokens that reached the consumer after the cancel, or left the backend after its stop."""
    stop_s: float | None
    """From the cancel until the request was seen out of the scheduler, with its slot free."""
    generated_tokens: int
    """All that the backend generated for the request, by its own running total."""
    generated_after_stop: int
    idle_cores: float | None
    """The worker's CPU use once it had no request left. A server's is not judged."""
    neighbour: Companion
    next_request: Companion
    kv_left_in_use: float | None = None
    """The share of a pooled KV cache that did not come back."""

    @property
    def stopped_short(self) -> bool:
        return self.generated_tokens < self.asked_tokens and self.generated_after_stop <= 0

    @property
    def went_idle(self) -> bool:
        return self.idle_cores is None or self.idle_cores <= QUIET_CORES

    def __str__(self) -> str:
        stop = "no stop seen" if self.stop_s is None else f"stopped in {self.stop_s * 1000:.0f} ms"
        return f"{stop}, at token {self.generated_tokens} of {self.asked_tokens}"


def long_request(engine: Engine) -> tuple[list[int], int]:
    """A short prompt, and all the tokens that the context has room for."""
    prompt = engine.tokenizer.encode("Counting: 1, 2, 3,")
    asked = min(_MOST_TOKENS, engine.workload.max_model_len - len(prompt))
    if asked < _FEWEST_TOKENS:
        raise Unverified("The context is too short to cancel in. Raise --max-model-len.")
    return prompt, asked


async def read_events(stream: Stream, events: int) -> None:
    async for event in stream:
        if event.index + 1 == events:
            return


def neighbour_tokens(pace: float) -> int:
    """Enough to outlast the cancel, at that many tokens a second."""
    return max(SMALL_REQUEST_TOKENS, int(_NEIGHBOUR_S * pace))


async def complete(stream: Stream, asked_tokens: int) -> Companion:
    usage = (await stream.finish()).usage
    return Companion(asked_tokens, usage.completion_tokens, usage.finish_reason)
