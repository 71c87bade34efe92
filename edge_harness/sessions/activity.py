"""What a backend is doing at one moment, by its own gauges and counters."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from ..errors import HarnessError

_COUNTERS = (
    *("generated", "prompt_tokens", "steps", "preemptions"),
    *("drafts", "draft_tokens", "accepted_tokens"),
)


class ActivityUnreadable(HarnessError):
    """The backend's gauges and counters could not be read."""

    code = "metrics_unreadable"

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(f"{problem}. {remedy}".strip())
        self.problem = problem


@dataclass(frozen=True)
class Speculation:
    """The speculative decoding statistics between two readings."""

    drafts: int
    draft_tokens: int
    accepted_tokens: int
    accepted_by_position: list[int]
    acceptance_length: float
    """The mean number of tokens per draft, including the token that the main model adds."""
    acceptance_rate: float | None


@dataclass(frozen=True)
class Activity:
    """One reading of the gauges and counters. A value that the backend does not report is None."""

    running: int
    waiting: int
    generated: int | None = None
    """The generated tokens.

    Among servers, only vLLM counts them live. llama.cpp adds a request's tokens when the request
    ends, and only if the client is still connected.
    """
    prompt_tokens: int | None = None
    """The processed prompt tokens. llama.cpp leaves out cached tokens."""
    steps: int | None = None
    """A live count of decode work.

    llama.cpp counts its decode calls, including prefill. SGLang counts the tokens of all requests,
    except each request's first token.
    """
    preemptions: int | None = None
    drafts: int | None = None
    draft_tokens: int | None = None
    accepted_tokens: int | None = None
    accepted_by_position: Mapping[int, int] = field(default_factory=dict)
    family: str | None = None
    """The kind of server: `vllm`, `llamacpp`, `sglang` or `lemonade`. None for a worker."""
    running_tokens: int | None = None
    """The part of `generated` that belongs to the requests that are still running."""
    kv_usage: float | None = None
    """The share of a pooled KV cache that requests use."""
    cpu_s: float | None = None
    """The CPU time that the backend's processes have used, as the OS counts it."""

    @property
    def requests(self) -> int:
        return self.running + self.waiting

    @property
    def is_lazy(self) -> bool:
        """Whether gauges keep old values for a while, and counters appear late."""
        return self.family == "sglang"

    def fell_since(self, earlier: Self) -> list[str]:
        """Return the counters that decreased or disappeared, as they do when a server restarts."""
        pairs = {name: (getattr(earlier, name), getattr(self, name)) for name in _COUNTERS}
        return [name for name, (then, now) in pairs.items() if (now or 0) < (then or 0)]

    def gain_since(self, earlier: Self, counter: str) -> int | None:
        """Return how much a counter increased, or None if this reading does not have it.

        A counter that `earlier` lacks starts from 0, because SGLang shows a counter only after its
        first increase.
        """
        now: int | None = getattr(self, counter)
        return None if now is None else now - (getattr(earlier, counter) or 0)

    def work_since(self, earlier: Self) -> int:
        """Return the increase in generated tokens or in decode steps, whichever is larger."""
        return max(self.gain_since(earlier, counter) or 0 for counter in ("generated", "steps"))

    def speculation_since(self, earlier: Self) -> Speculation | None:
        """Return the statistics since `earlier`, or None after a restart or with no drafts."""
        drafts = self.gain_since(earlier, "drafts")
        accepted = self.gain_since(earlier, "accepted_tokens")
        if not drafts or accepted is None or self.fell_since(earlier):
            return None
        drafted = self.gain_since(earlier, "draft_tokens") or 0
        by_position = [
            count - earlier.accepted_by_position.get(position, 0)
            for position, count in sorted(self.accepted_by_position.items())
        ]
        rate = accepted / drafted if drafted else None
        return Speculation(drafts, drafted, accepted, by_position, 1 + accepted / drafts, rate)
