"""The calls of the workers that run a model on samples. worker/inference/ answers them."""

from dataclasses import dataclass
from typing import Any

from .calls import Call, ExportCheckpoint
from .device import ProviderChoice
from .evidence import Evidence, Trace


@dataclass
class LoadPart(Call[None], op="load", timeout="load_timeout"):
    """Create a task's Processor or SourceModel."""

    part: str
    folder: str
    options: dict[str, Any]
    threads: int
    hidden_modules: list[str]
    """The modules that the worker must treat as not installed."""


@dataclass
class LoadModel(Call[None], op="load", timeout="load_timeout"):
    """Load a model's graphs, and create the task's Program."""

    provider: ProviderChoice
    threads: int
    program: str
    options: dict[str, Any]


@dataclass
class ModelGraph:
    path: str
    stand_in: str | None
    """A rewritten copy of the graph, to be loaded instead."""
    data_folder: str
    shapes: dict[str, list[int | str]]
    types: dict[str, str]


@dataclass
class LoadOrtModel(LoadModel):
    graphs: dict[str, ModelGraph]
    is_static: bool


@dataclass
class LoadTorchModel(LoadModel):
    parts: str
    folder: str
    dtype: str


@dataclass
class FirstRun:
    """The evidence of where a session's first run executed."""

    graph: str
    shapes: dict[str, list[int]]
    evidence: Evidence | None = None
    trace: Trace | None = None


class GetFirstRuns(Call[list[FirstRun]], op="first_runs"):
    """Return the first run of each session so far."""


@dataclass
class RecordCalls(Call[None], op="record_calls"):
    """Save the next `most` calls of each graph, as GRAPH-NUMBER-inputs.npz and -outputs.npz.

    A call's file leaves out the held inputs that an earlier file has.
    """

    folder: str | None
    most: int


class Interrupt(Call[None], op="interrupt", timeout="cancel_timeout"):
    """Make the running request fail soon."""


@dataclass
class ExportParts(ExportCheckpoint):
    """Export each TorchPart of a checkpoint as NAME.onnx."""

    parts: str
    options: dict[str, Any]


@dataclass
class QuantiseGraphs(ExportCheckpoint):
    """Quantise each graph to NAME.onnx. `checkpoint` is the folder of the recorded calls."""

    graphs: dict[str, str]
    in_7_bits: bool
    """Whether the weights use only half of their range."""
