"""Placement evidence from a real run. A field is None if the runtime did not record it."""

from dataclasses import dataclass, field


@dataclass
class AssignedNode:
    name: str
    op: str
    provider: str


@dataclass
class Kernel(AssignedNode):
    seconds: float
    output_shapes: list[list[int]] = field(default_factory=list)
    run: int = 0
    """The number of runs that had ended when the kernel started."""


@dataclass
class Evidence:
    """ONNX Runtime's assignment of nodes to providers, and its profile of a run."""

    assignment: list[AssignedNode] | None = None
    kernels: list[Kernel] | None = None
    input_shapes: dict[str, list[int]] = field(default_factory=dict)
    report: object = None
    """The vendor's own report, as JSON."""
    submissions: int | None = None
    """The number of commands that the worker sent to the NPU, according to the driver."""
    allows_late_fallback: bool = False
    """Whether the provider may silently use the CPU for a part that it compiles during a run."""
    has_free_inputs: bool = False
    """Whether the session still has an input with a free dimension."""


@dataclass
class Operator:
    op: str
    device: str
    multiply_adds: int | None
    dtype: str | None = None


@dataclass
class Trace:
    """The operators of a real step, each with the device that ran it."""

    operators: list[Operator] | None = None
    fallbacks: dict[str, bool] = field(default_factory=dict)
    """The operators that DirectML ran on the CPU, each with whether it is compute-heavy."""
