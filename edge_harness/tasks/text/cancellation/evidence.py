"""What a cancellation showed, and the interface of the two ways to observe one."""

from dataclasses import dataclass
from typing import Protocol, Self

from ....errors import Unverified, WorkerError
from ....sessions.stream import TokenStream
from ..activity_watch import QUIET_CORES

NEIGHBOUR_S = 1.0
"""The request beside the cancel is sized to run this long."""
ROOM_FOR_A_TEMPLATE = 64


@dataclass(frozen=True)
class Companion:
    """Another request, which the cancel must not harm."""

    asked_tokens: int
    tokens: int
    finish_reason: str
    ends_there_alone: bool = False
    """Whether the model ends this answer at the same token without a cancel."""

    @classmethod
    async def finish(cls, stream: TokenStream) -> Self:
        """Read the stream to its end, and describe it."""
        try:
            reason = (await stream.finish()).usage.finish_reason
        except WorkerError as error:
            if not stream.has_ended:  # The worker itself is gone.
                raise
            reason = f"error: {error}"
        return cls(stream.max_tokens, stream.usage.completion_tokens, reason)

    @property
    def is_complete(self) -> bool:
        is_full = self.tokens == self.asked_tokens and self.finish_reason == "length"
        return is_full or self.ends_there_alone

    def __str__(self) -> str:
        counts = f"{self.tokens} of {self.asked_tokens} tokens"
        return f'it got {counts}, and its finish reason was "{self.finish_reason}".'


@dataclass(frozen=True)
class Stop:
    """What the backend did after the cancel. `Cancellation` describes the fields."""

    stop_s: float | None
    generated_tokens: int
    generated_after_stop: int
    neighbour: Companion
    idle_cores: float | None = None
    kv_left_in_use: float | None = None


class CancelObserver(Protocol):
    """A way to see whether a backend stops a request."""

    is_estimate: bool
    """Whether the token counts are estimated from CPU time."""

    async def submit(self, prompt: list[int], tokens: int) -> TokenStream: ...

    async def add_neighbour(self, victim: TokenStream, prompt: list[int]) -> TokenStream:
        """Start a second request that outlasts the cancel."""

    async def cancel(self, victim: TokenStream, neighbour: TokenStream) -> Stop:
        """Cancel the victim, let the neighbour finish, and wait until the backend is idle."""


@dataclass(frozen=True)
class Cancellation:
    """The evidence of the cancellation criterion."""

    asked_tokens: int
    delivered_tokens: int
    dropped_tokens: int
    late_tokens: int
    """Tokens that reached the consumer after the cancel, or left the backend after its stop."""
    stop_s: float | None
    """The time from the cancel until the request had left the scheduler and freed its slot."""
    generated_tokens: int
    """All tokens generated for the request, according to the backend's own counters."""
    generated_after_stop: int
    idle_cores: float | None
    """The worker's CPU use with no request left. None if the backend does not report CPU use."""
    neighbour: Companion
    next_request: Companion
    kv_left_in_use: float | None = None
    """The share of a pooled KV cache that was not freed."""
    changed_requests: list[str] | None = None
    """The requests whose tokens differ from the tokens that their prompts gave alone.

    None if the backend batches requests, which changes rounding. Only parity checks those tokens.
    """
    from_cpu_time: bool = False
    """Whether the stop and the generated tokens are estimates from a server's CPU time."""

    @property
    def stopped_short(self) -> bool:
        return self.generated_tokens < self.asked_tokens and self.generated_after_stop <= 0

    @property
    def went_idle(self) -> bool:
        return self.idle_cores is None or self.idle_cores <= QUIET_CORES

    def __str__(self) -> str:
        where = f"token {self.generated_tokens} of {self.asked_tokens}"
        if self.from_cpu_time:
            stop = "no stop seen" if self.stop_s is None else "stopped"
            return f"{stop}, near {where}, by the server's CPU time"
        stop = "no stop seen" if self.stop_s is None else f"stopped in {self.stop_s * 1000:.0f} ms"
        return f"{stop}, at {where}"


async def require_running(*streams: TokenStream) -> None:
    """Raise Unverified if a request has already ended, or its error if it failed."""
    for stream in streams:
        if stream.has_ended:
            await stream.finish()
            raise Unverified(
                "A request ended before the cancel, so there was nothing to observe. "
                "If the model is very fast, raise --max-model-len."
            )
