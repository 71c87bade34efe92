"""What a subclass of InferenceTask defines, and the harness calls."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from ...backends.exporting import built_helper
from ...config.settings import Settings
from ...machine import laptop
from ...models.files import ModelFiles
from ...models.task_config import config_to_infer_from
from ...models.task_model import TaskModel, read_task_model
from ...routes.resolve import ResolvedRoute, resolve_helper
from ...routes.route import BOARD_PROCESSOR, PROCESSOR
from ...sessions.session import Observable
from ...worker.wire.tensors import Tensors
from ..outputs import OutputCheck, check_outputs
from ..task import Task
from ..workload import Outputs
from .accuracy import Better, Grader
from .data import Dataset

Timeline = Sequence[tuple[float, Tensors]]
"""Each piece of an answer, with the seconds from the start of the request to its arrival."""


class InferenceHooks(Task):
    """All that differs between tasks whose models answer samples.

    A sample and an answer are both dicts of numpy arrays. Worker code is named as
    `/path/file.py:name`, and implements the classes of `edge_worker.inference.parts`.
    """

    criteria: Mapping[str, Observable | None] = MappingProxyType(
        {
            "startup": Observable.LOADING,
            "parity": None,
            "placement": Observable.PLACEMENT,
            "memory": Observable.MEMORY,
            "accuracy": None,
        }
    )
    benchmarks: tuple[str, ...] = ("inference",)
    ignored_settings = frozenset({
        "tokenizer", "genai", "max_tokens", "max_model_len", "max_num_seqs", "inputs", "dim",
        "max_num_batched_tokens", "prompt_tokens", "gen_tokens", "context_tokens", "concurrency",
        "recogniser",
    })  # fmt: skip
    priority = -1  # Before the graph task, which takes any ONNX file.

    processor: str
    """The Processor class."""
    program: str
    """The Program class."""
    torch_parts: str | None = None
    """The function `(folder, options) -> dict[str, TorchPart]` that splits a checkpoint."""
    source_model: str | None = None
    """The SourceModel class. With None, the reference is the model's own files on the CPU."""
    finishes = False
    """Whether each output of the program goes through the processor's `finish`."""
    processor_needs_torch = False
    """If not, PyTorch is hidden from the processor, which saves seconds and 300 MB."""
    graph_files: Mapping[str, tuple[str, ...]] = MappingProxyType({"model": ("model.onnx",)})
    """The name of each graph, with the names that its file can have in a user's ONNX folder."""
    config_files: tuple[str, ...]
    """The files to download beside the weights. A folder with the first has a pre-processing."""
    built_in_data: Path
    """A few samples, in the form that --data takes."""
    accuracy_metrics: tuple[str, ...] = ()
    """The names of the metrics that the grader gives."""
    benchmark_metrics: Mapping[str, tuple[str, Better]] = MappingProxyType(
        {"latency_s": ("s", "lower"), "samples_s": ("samples/s", "higher")}
    )
    """The benchmark's metrics, each with its unit and whether "higher" or "lower" is better."""

    @property
    def metrics(self) -> Mapping[str, Sequence[str]]:  # type: ignore[override]
        return {
            "accuracy": self.accuracy_metrics,
            "inference": [*self.benchmark_metrics, "model_s"],
        }

    # Models

    def recognises(self, route: ResolvedRoute) -> bool:
        config = None if route.spec.backend.is_external else config_to_infer_from(route.settings)
        return bool(config and self.recognises_config(config))

    @abstractmethod
    def recognises_config(self, config: Mapping[str, Any]) -> bool:
        """Return whether a config.json describes a model for this task."""

    def read_model(self, settings: Settings) -> TaskModel:
        """Find the model's files, but download no weights. Raise Refused if they are unusable."""
        return read_task_model(settings, self.graph_files, self.config_files)

    def options(self, files: ModelFiles, source: ModelFiles | None) -> dict[str, Any]:
        """Return the JSON that the worker code gets. `source` can supply what `files` lacks."""
        return {}

    def check_route(self, route: ResolvedRoute, model: TaskModel) -> None:
        """Raise Refused if the model cannot run on the route, for a reason of the task's own."""

    @abstractmethod
    def activation_bytes(self, model: TaskModel) -> int:
        """Return the memory that the largest sample needs in float32, beyond the weights."""

    def load_bytes(self, model: TaskModel, weights: int) -> int:
        """Return the memory that ONNX Runtime's copies of these weights add to the peak."""
        return weights

    def sessions_per_graph(self, model: TaskModel) -> int:
        """Return how many shapes of a graph are compiled on a device that needs static shapes."""
        return 1

    def processor_bytes(self, model: TaskModel) -> int:
        """Return the peak memory of the processor's worker."""
        return PROCESSOR.runtime_reserve * (3 if self.processor_needs_torch else 1)

    async def processor_route(self, settings: Settings) -> ResolvedRoute:
        """Return the route whose interpreter runs the processor."""
        if laptop.is_attached():  # Pre-processing is measured, so it runs on the board.
            return await built_helper(BOARD_PROCESSOR, settings)
        return resolve_helper(PROCESSOR, settings, quick=True).as_reference(on_cpu=False)

    # Samples and answers

    @abstractmethod
    def open_data(self, path: Path, model: TaskModel) -> Dataset:
        """List the samples in --data, without reading them. Raise BadInput if there are none."""

    @abstractmethod
    def to_sample(self, value: Any) -> Tensors:
        """Convert what a user passes to `edge_model` or `run`. Raise BadInput if that fails."""

    def largest_samples(self, model: TaskModel) -> list[Tensors]:
        """Return the samples that need the most memory, if that depends on the sample."""
        return []

    def join(self, pieces: list[Tensors]) -> Tensors:
        """Return the whole answer from its pieces."""
        if len(pieces) == 1:
            return pieces[0]
        return {
            name: np.concatenate([it[name] for it in pieces]) for name in next(iter(pieces), ())
        }

    def present(self, answer: Tensors, model: TaskModel) -> Any:
        """Convert an answer, or a piece of one, to what `edge_model` returns and `run` prints."""
        return answer

    def pass_on(self, answer: Tensors, model: TaskModel) -> Any:
        """Convert an answer, or a piece of one, to what a stage of a pipeline gives."""
        return self.present(answer, model)

    def comparable(self, answer: Tensors) -> Outputs:
        """Return the parts of an answer that `ab` compares between its two sides."""
        return answer

    # Checks and metrics

    def check_answer(self, answer: Tensors, expected: Tensors, min_db: float) -> list[OutputCheck]:
        """Compare a float model's answer with the reference's, for the parity criterion."""
        return check_outputs(answer, expected, min_db)

    @abstractmethod
    def grader(self, model: TaskModel, data: Dataset) -> Grader:
        """Return a new object that scores the answers, for the accuracy criterion."""

    def timings(self, sample: Tensors, timeline: Timeline, total_s: float) -> dict[str, float]:
        """Return one request's value of each of `benchmark_metrics`."""
        return {"latency_s": total_s, "samples_s": 1 / total_s}
