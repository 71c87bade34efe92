"""The messages that a worker may send. Anything else breaks the protocol."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

FinishReason = Literal["length", "stop", "cancelled", "error"]


@dataclass
class Hello:
    protocol: int
    token: str
    pid: int
    versions: dict[str, str]


@dataclass
class Reply:
    id: int
    worker_s: float
    result: Any = None
    """The result, whose type is the call's `reply_type`."""
    error: str | None = None
    kind: str = "reply"


@dataclass
class Progress:
    """A message that tells the controller that a long call is making progress."""

    kind: str = "progress"


@dataclass
class End:
    reason: FinishReason
    generated: int
    device_s: float
    worker_s: float
    queued_s: float | None = None
    error: str | None = None


@dataclass
class Chunk:
    stream: int
    epoch: int
    tokens: list[tuple[int, float]]
    """Each token's id, and its time in seconds since the worker received the request."""
    end: End | None = None
    kind: str = "chunk"


Send = Callable[[Hello | Reply | Progress | Chunk], None]
