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
    drafts: int
    draft_tokens: int
    accepted_tokens: int
    accepted_by_position: list[int]
    acceptance_length: float
    """The tokens that a draft yields, with the one that the model adds itself."""
    acceptance_rate: float | None


@dataclass(frozen=True)
class Activity:
    """One reading. A value that the backend does not report is None."""

    running: int
    waiting: int
    generated: int | None = None
    """Only vLLM's is live. llama.cpp adds a request's tokens at its end, if its client stayed."""
    prompt_tokens: int | None = None
    """llama.cpp leaves out those that it had cached."""
    steps: int | None = None
    """llama.cpp's decode calls, prefill included. It is live."""
    preemptions: int | None = None
    drafts: int | None = None
    draft_tokens: int | None = None
    accepted_tokens: int | None = None
    accepted_by_position: Mapping[int, int] = field(default_factory=dict)
    is_lazy: bool = False
    """Whether gauges keep old values for a while, and counters appear late, as in SGLang."""
    running_tokens: int | None = None
    """The part of `generated` that belongs to the requests that are still running."""
    kv_usage: float | None = None
    """The share of a pooled KV cache that requests hold."""
    cpu_s: float | None = None
    """The CPU time that the backend's processes have used, as the OS counts it."""

    @property
    def requests(self) -> int:
        return self.running + self.waiting

    def fell_since(self, earlier: Self) -> list[str]:
        """The counters that went down or vanished, as they do when a server restarts."""
        pairs = {name: (getattr(earlier, name), getattr(self, name)) for name in _COUNTERS}
        return [name for name, (then, now) in pairs.items() if (now or 0) < (then or 0)]

    def gain_since(self, earlier: Self, counter: str) -> int | None:
        """SGLang shows a counter only once it has counted, so an absent one starts from 0."""
        now: int | None = getattr(self, counter)
        return None if now is None else now - (getattr(earlier, counter) or 0)

    def work_since(self, earlier: Self) -> int:
        """Return the tokens or the decode steps in between, whichever counter moved more."""
        return max(self.gain_since(earlier, counter) or 0 for counter in ("generated", "steps"))

    def speculation_since(self, earlier: Self) -> Speculation | None:
        """None if nothing was drafted in between, or if the server restarted."""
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
