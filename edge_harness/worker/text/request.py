"""The state of one request in the worker: the remaining work and the unsent tokens."""

import math
import time
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from ..wire.calls import Submit
from ..wire.messages import Chunk, End, FinishReason
from ..wire.protocol import MAX_CHUNK_TOKENS, STREAM_WINDOW_CHUNKS

Logits = npt.NDArray[np.floating[Any]]

# Tokens are sent in batches, because one frame per token slows a small model by several percent.
_BATCH_S = 0.05


class Slot(Protocol):
    """The runtime's state for one sequence."""

    position: int

    def reset(self) -> None:
        """Clear the sequence."""

    def feed(self, tokens: list[int]) -> Logits:
        """Extend the sequence, and return the logits of its last position."""

    def interrupt(self) -> None:
        """Make a running `feed` fail soon. Another thread calls this method."""


@dataclass(eq=False)
class Request(Submit):
    generated: int = 0
    finish_reason: FinishReason | None = None
    error: str | None = None
    unacknowledged_chunks: int = 0
    queued_s: float | None = None
    device_s: float = 0.0
    _received_at: float = field(default_factory=time.perf_counter)
    _sent_s: float = -math.inf
    _prefilled: int = 0
    _last_token: int = 0
    _unsent: list[tuple[int, float]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._random = np.random.default_rng(self.seed) if self.temperature else None

    def age_s(self) -> float:
        return time.perf_counter() - self._received_at

    @property
    def in_prefill(self) -> bool:
        return self._prefilled < len(self.prompt)

    @property
    def can_step(self) -> bool:
        """Whether the request may continue. False while a slow consumer has too many chunks."""
        return self.unacknowledged_chunks < STREAM_WINDOW_CHUNKS

    def step(self, slot: Slot, chunk_tokens: int) -> int | None:
        """Run one prefill chunk or one decode step. Return the new token, or None mid-prefill."""
        tokens = [self._last_token]
        if self.in_prefill:
            tokens = self.prompt[self._prefilled : self._prefilled + chunk_tokens]
            self._prefilled += len(tokens)
        started = time.perf_counter()
        try:
            logits = slot.feed(tokens)
        finally:
            self.device_s += time.perf_counter() - started
        return None if self.in_prefill else self.choose(logits)

    def choose(self, logits: Logits) -> int:
        best = int(logits.argmax())  # argmax returns a NaN if there is one, so one check is enough.
        if not math.isfinite(logits[best]):
            raise FloatingPointError(f"the model's logits contain {logits[best]}")
        if self._random is None:
            return best
        noise = self._random.gumbel(size=logits.shape)
        return int((logits.astype(np.float64) + self.temperature * noise).argmax())

    def add(self, token: int) -> None:
        self._last_token = token
        self._unsent.append((token, self.age_s()))
        self.generated += 1
        if token in self.stop_tokens:
            self.finish_reason = "stop"
        elif self.generated >= self.max_tokens:
            self.finish_reason = "length"

    def cancel(self, epoch: int) -> None:
        self.epoch, self.finish_reason = epoch, "cancelled"
        self._unsent.clear()

    def chunk_is_due(self) -> bool:
        waited = self.age_s() - self._sent_s >= _BATCH_S
        return len(self._unsent) >= (1 if waited else MAX_CHUNK_TOKENS)

    @property
    def is_drained(self) -> bool:
        return not self._unsent

    def take_chunk(self) -> Chunk:
        """Return the next chunk of unsent tokens. A finished request's last chunk has an End."""
        tokens = self._unsent[:MAX_CHUNK_TOKENS]
        age_s = self._sent_s = self.age_s()
        del self._unsent[:MAX_CHUNK_TOKENS]
        self.unacknowledged_chunks += 1
        end, reason = None, self.finish_reason
        if reason and self.is_drained:
            end = End(reason, self.generated, self.device_s, age_s, self.queued_s, self.error)
        return Chunk(self.stream, self.epoch, tokens, end)
