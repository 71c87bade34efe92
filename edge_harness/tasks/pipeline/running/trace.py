"""What one stage did for one request: when it worked, what it got and what it gave."""

import time
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from ....sessions.stream import TokenStream
from ....worker.wire.tensors import Tensors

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
class Call:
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
    calls: list[Call] = field(default_factory=list)
    outputs: list[tuple[float, Any]] = field(default_factory=list)
    """Each piece that the stage passed on, with the time at which it was ready."""
    finished_s: float | None = None
    """When the model finished its last call, even if its output was still queued then."""
    _since_s: float = 0.0

    def now_s(self) -> float:
        return time.perf_counter() - self.started_at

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
