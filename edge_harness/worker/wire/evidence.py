"""What a runtime recorded about where a real run executed. None means that it recorded nothing."""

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


@dataclass
class Evidence:
    """ONNX Runtime's assignment of nodes to providers, and its profile of a run."""

    assignment: list[AssignedNode] | None = None
    kernels: list[Kernel] | None = None
    input_shapes: dict[str, list[int]] = field(default_factory=dict)
    report: object = None
    """The vendor's own report, as JSON."""
    submissions: int | None = None
    """The commands that the NPU's driver has counted for the worker."""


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
    """The operators that DirectML said it ran on the CPU, and whether each is a heavy one."""
