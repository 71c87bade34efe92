"""What one stage did for one request: when it worked, what it got and what it gave."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np

from ....sessions.stream import TokenStream
from ....worker.wire.tensors import Tensors
from ...speech.audio import Audio

_SHORTEST_GAP_S = 0.001


class State(StrEnum):
    WAITING = "waiting"
    """The stage waits for its input."""
    BUSY = "busy"
    HELD = "held"
    """The stage waits for room in the queue after it."""
    DONE = "done"


@dataclass
class Span:
    state: State
    start_s: float
    end_s: float


@dataclass
class ModelCall:
    """One use of a stage's model."""

    sample: Tensors
    pieces: list[Tensors] = field(default_factory=list)
    """The answer of a model that does not generate text."""
    stream: TokenStream | None = None


@dataclass
class StageTrace:
    """Times are in seconds from the start of the request."""

    name: str
    started_at: float = field(default_factory=time.perf_counter)
    state: State = State.WAITING
    spans: list[Span] = field(default_factory=list)
    calls: list[ModelCall] = field(default_factory=list)
    outputs: list[tuple[float, Any]] = field(default_factory=list)
    """Each piece that the stage passed on, with the time at which it was ready."""
    finished_s: float | None = None
    """When the model finished its last call, even if its output was still queued then."""
    began: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when the model has its first call, or when the request has ended without one."""
    _since_s: float = 0.0

    @property
    def output(self) -> Any:
        """All that the stage passed on, or None."""
        return join([piece for _, piece in self.outputs])

    def describe_output(self) -> str:
        if not isinstance(output := self.output, str):
            return "(nothing)" if output is None else str(output)
        # Sentences have lost the spaces between them, and a language model's tokens have not.
        generated = "".join(call.stream.text for call in self.calls if call.stream)
        return generated.strip() or " ".join(piece.strip() for _, piece in self.outputs)

    def now_s(self) -> float:
        return time.perf_counter() - self.started_at

    def add_call(self, call: ModelCall) -> None:
        self.calls.append(call)
        self.began.set()

    def enter(self, state: State) -> None:
        span = Span(self.state, self._since_s, self.now_s())
        last = self.spans[-1] if self.spans else None
        is_gap = span.state is not State.BUSY and span.end_s - span.start_s < _SHORTEST_GAP_S
        if last and (is_gap or last.state is span.state):
            last.end_s = span.end_s
        else:
            self.spans.append(span)
        self.state, self._since_s = state, span.end_s

    def seconds(self, *states: State) -> float:
        return sum(span.end_s - span.start_s for span in self.spans if span.state in states)


def join(pieces: Sequence[Any]) -> Any:
    """Return the whole text or audio. Return None if there is none, or if the text is blank."""
    if all(isinstance(piece, str) for piece in pieces):
        return text if (text := "".join(pieces)).strip() else None
    if isinstance(pieces[0], Audio):
        return Audio(np.concatenate([piece.samples for piece in pieces]), pieces[0].rate)
    return list(pieces) if pieces[1:] else pieces[0]
