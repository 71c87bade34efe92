"""The call that each peer worker answers."""

from dataclasses import dataclass

from edge_harness.worker.wire.calls import Call


@dataclass
class Timed(Call[tuple[list[int], float]], op="timed"):
    """Generate, and return the tokens and the seconds from the first to the last."""

    prompt: list[int]
    count: int
