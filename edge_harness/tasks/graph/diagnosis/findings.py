"""The result of a diagnosis, as `--json` and the history hold it."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ....errors import Refusal
from ....models.graphs.graph_file import GraphIdentity
from ....sessions.placement import Placement
from ...outputs import OutputCheck

FaultKind = Literal["provider", "crash", "export", "quantisation"]


@dataclass(frozen=True)
class Reproducer:
    graph: Path
    inputs: Path
    expected: Path
    script: Path
    has_weights: bool
    weight_bytes: int


@dataclass
class Fault:
    """A node, or a group of nodes, whose output is wrong although its inputs are right."""

    node: str
    op: str
    kind: FaultKind
    cause: str
    local_snr_db: float | None
    """None if the output has no SNR: after a crash, or with NaN or another shape."""
    least_snr_db: float
    nodes: list[str]
    """All the nodes of a group, or else only `node`."""
    tensor: str
    sample: str | None
    """The file with the inputs that gave the largest error, if --inputs is a folder."""
    accumulated_snr_db: float | None = None
    reference_nodes: list[str] = field(default_factory=list)
    reproducer: Reproducer | None = None


@dataclass(frozen=True)
class NodeError:
    """The error at one point of the graph, against the CPU or the reference."""

    node: str
    op: str
    local_snr_db: float | None
    accumulated_snr_db: float | None
    nodes: int = 1
    """The number of nodes that were run together, and that end with `node`."""


@dataclass
class Remedy:
    nodes: list[str]
    verified: bool
    on_cpu: list[str]
    from_reference: list[str]
    """The nodes to keep in float or to export again, under the reference's names."""
    outputs: list[OutputCheck]
    """Each output's worst result with the remedy."""
    graph: Path | None = None


@dataclass
class Diagnosis:
    graph: GraphIdentity
    dims: dict[str, int]
    reference: str | None
    samples: int
    route: str | None = None
    device: str | None = None
    refusals: list[Refusal] = field(default_factory=list)
    placement: Placement | None = None
    outputs: list[OutputCheck] = field(default_factory=list)
    """Each output's worst result, against the reference or else the CPU."""
    searched_samples: int = 0
    faults: list[Fault] = field(default_factory=list)
    remedy: Remedy | None = None
    reproducer: Reproducer | None = None
    unverified: list[str] = field(default_factory=list)
    """What could not be checked or explained."""
    against_cpu: list[NodeError] = field(default_factory=list)
    against_reference: list[NodeError] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)


def finite(snr_db: float) -> float | None:
    return snr_db if math.isfinite(snr_db) else None
