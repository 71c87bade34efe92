"""Where a graph's time goes: to its operators, and to moving tensors off and onto the device."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class OperatorTime:
    node: str
    op: str
    device: str
    seconds: float
    share: float
    fused_nodes: int | None = None
    """For an event that covers all of the device's nodes, their number."""
    is_fused: bool = False
    """Whether this is the provider's one event for a whole part of the graph."""


@dataclass(frozen=True)
class Crossing:
    """A tensor that one side computes and the other side reads."""

    tensor: str
    from_node: str
    to_node: str
    to_device: str
    bytes: int | None
    seconds: float | None = None
    basis: Literal["profile", "estimate"] | None = None


@dataclass(frozen=True)
class TimeProfile:
    operators: list[OperatorTime] = field(default_factory=list)
    """The slowest first."""
    crossings: list[Crossing] = field(default_factory=list)
    note: str | None = None
    """A sentence on what the times leave out, such as the operators inside a fused event."""
