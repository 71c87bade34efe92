"""Download, export and quantise a model, and start its workers and its reference's."""

import asyncio
import hashlib
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

from ...backends.exporting import ExportJob, export_once, fetch_checkpoint
from ...backends.on_laptop import close_on_laptop, decode_tensors, encode_tensors
from ...backends.threads import in_daemon_thread
from ...config.settings import Settings
from ...errors import BadInput, Refused, Unverified, WorkerError
from ...machine import laptop
from ...machine.resources import usable_cores
from ...models.exports import CachedExport
from ...models.files import Folder, ModelFiles
from ...models.laptop_repo import for_laptop
from ...models.task_model import TaskModel, float32_bytes
from ...planning.budget import Budget
from ...planning.plan import Plan
from ...planning.target import reserve, target_of
from ...routes.resolve import ResolvedRoute, resolve_helper
from ...routes.route import EXPORTER, REFERENCE
from ...sessions.steps import ProgramLoading, StepSession
from ...worker.wire.inference import ExportParts, LoadPart, QuantiseGraphs
from ...worker.wire.tensors import Tensors, packed_size
from .data import Dataset, Skipped, read_each
from .hooks import InferenceHooks
from .model import InferenceModel
from .planning import QUANTISED, runs_onnx

T = TypeVar("T")
Graphs = dict[str, Path]

_CALIBRATION_SAMPLES = 32
_CALIBRATION_CALLS = 256  # For each graph. A decoder is called many times for one sample.
_KEPT_BYTES = 128 << 20
_FLOAT_COPIES = 4  # An export or a calibration holds several copies of the weights.


class SourceSession(StepSession):
    """The float32 source model, with its own pre-processing."""

    def answer(self, sample: Tensors) -> Tensors:
        with blaming_the_reference():
            return next(self.steps("answer", sample))


class _SourceOnLaptop(SourceSession):
    def __init__(self, route: ResolvedRoute, number: int) -> None:
        self.route, self._number = route, number

    def steps(self, method: str, inputs: Tensors) -> Iterator[Tensors]:
        sample = encode_tensors(inputs)
        yield decode_tensors(laptop.ask("answer_with_source", number=self._number, sample=sample))

    async def close(self) -> None:
        await close_on_laptop(self._number)


@contextmanager
def blaming_the_reference() -> Iterator[None]:
    """Raise Unverified if the reference fails, because that says nothing about the model."""
    try:
        yield
    except (Refused, WorkerError) as error:
        raise Unverified(f"The reference did not run. {error}") from None


@dataclass(frozen=True)
class ModelLoader:
    """An admitted plan's model, with the samples that it is calibrated and tested on."""

    task: InferenceHooks
    plan: Plan
    model: TaskModel
    data: Dataset

    @property
    def route(self) -> ResolvedRoute:
        return self.plan.route

    @property
    def budget(self) -> Budget:
        assert self.plan.budget
        return self.plan.budget

    @property
    def quantises(self) -> bool:
        """Whether the harness quantises the model itself."""
        is_float = not self.model.graphs or self.model.graph_dtype == "float32"
        return self.plan.dtype in QUANTISED and is_float

    @cached_property
    def split(self) -> tuple[list[int], list[int]]:
        """The indices of the calibration samples, and of the samples to score."""
        settings, everything = self.route.settings, list(range(len(self.data)))
        if not settings.data:  # The built-in samples are never scored.
            return everything * self.quantises, everything[: settings.max_samples]
        if self.quantises and len(self.data) < 2:
            raise BadInput("--data needs two samples or more, because calibration takes some.")
        count = min(_CALIBRATION_SAMPLES, len(self.data) // 2) * self.quantises
        return self.data.split(count, settings.max_samples)

    @cached_property
    def timed(self) -> list[int]:
        """The indices of the samples to time. They are the same in every precision."""
        settings = self.route.settings
        return self.data.split(0, settings.max_samples)[1] if settings.data else self.split[1]

    @cached_property
    def fingerprint(self) -> str:
        """A short text that identifies the samples to time."""
        return self.data.fingerprint(self.timed)

    def read(self, indices: list[int]) -> Iterator[Tensors]:
        """Yield the readable samples. Raise BadInput if there are none."""
        return self._read_groups([indices])

    def few(self, indices: list[int], most: int) -> list[Tensors]:
        """Return samples from all over the data, to keep in memory. Large ones make them fewer."""
        samples, size, step = [], 0, max(1, len(indices) // most)
        # The later groups are read only in place of unreadable samples.
        for sample in islice(self._read_groups(indices[it::step] for it in range(step)), most):
            samples.append(sample)
            if (size := size + packed_size(sample)) > _KEPT_BYTES:
                break
        return samples

    async def open(self) -> InferenceModel:
        """Load the model on the route. No graph has run yet."""
        assert self.plan.dtype
        if not runs_onnx(self.route):
            return await self._open(self.route, self.plan.dtype, {})
        if self.quantises:
            graphs = await self._quantise(await self._own_graphs("float32"))
        else:
            graphs = await self._own_graphs(self.plan.dtype)
        return await self._open(self.route, self.plan.dtype, graphs)

    async def float_graphs(self) -> Graphs:
        """Return the float32 graphs that a quantised model was made from, if they are known."""
        if self.quantises:
            return await self._own_graphs("float32")
        if self.model.reference_graphs:
            return dict(self.model.reference_graphs)
        if beside := await _without_blocking(self.model.float_paths):
            return beside
        return await self._export(self.model.source, "float32") if self.model.source else {}

    async def open_on_cpu(self, graphs: Graphs) -> InferenceModel:
        """Load other graphs with the model's own pre-processing and program."""
        return await self._open(self.route.as_reference(on_cpu=True), "float32", graphs)

    async def open_reference(self) -> SourceSession | InferenceModel:
        """Load what the answers are compared with. Raise Unverified if that is unknown."""
        task, source = self.task, self.model.source
        if graphs := dict(self.model.reference_graphs):
            return await replace(self, model=self.model.as_its_reference()).open_on_cpu(graphs)
        if not task.source_model or (self.quantises and not source):
            return await self.open_on_cpu(await self._own_graphs("float32"))
        if not source:
            name = self.route.settings.model
            raise Unverified(
                f"The source of {name} is unknown. Give its checkpoint as --reference."
            )
        return await open_source_model(task, self.model, self.route.settings)

    def _read_groups(self, groups: Iterable[list[int]]) -> Iterator[Tensors]:
        skipped, has_read = Skipped(), False
        for _, tensors in read_each(chain.from_iterable(map(self.data.select, groups)), skipped):
            has_read = True
            yield tensors
        if not has_read:
            raise BadInput(f"No sample could be read. {skipped}. Check the files in --data.")

    @cached_property
    def _options(self) -> dict[str, Any]:
        return self.task.options(self.model.configs, self.model.fallback_configs)

    async def _open(self, route: ResolvedRoute, dtype: str, graphs: Graphs) -> InferenceModel:
        task, model, budget = self.task, self.model, self.budget
        session = route.spec.backend.program_session()
        assert session
        checkpoint = None if graphs else await _fetch(task, model.files)
        loading = ProgramLoading(
            task.program, self._options, dtype, graphs, checkpoint, task.torch_parts
        )
        hidden, size = [] if task.processor_needs_torch else ["torch"], task.processor_bytes(model)
        folder = await _fetch_configs(task, model.configs)
        processor = StepSession(await task.processor_route(route.settings))
        await _start(processor, task.processor, folder, self._options, size, hidden)
        try:
            # The budget includes the processor, which has its own reservation.
            needs = [budget.peak_bytes - size, 0]
            if budget.host_bytes:
                needs = [budget.peak_bytes, budget.host_bytes - size]
            reservation = reserve(route, route.settings.model, *needs)
            program = await session(route).load(loading, _threads(route), reservation)
        except BaseException:
            await processor.close()
            raise
        return InferenceModel(task, model, processor, program)

    async def _own_graphs(self, dtype: str) -> Graphs:
        own = await _without_blocking(self.model.paths_to_load)
        return own or await self._export(self.model.files, dtype)

    async def _export(self, files: ModelFiles, dtype: str) -> Graphs:
        task, settings, options = self.task, self.route.settings, self.task.options(files, None)
        assert task.torch_parts
        cached = CachedExport.of(files, dtype, task.name)
        if not cached.is_complete():
            await _fetch_configs(task, files)
            parts = resolve_helper(EXPORTER, settings).python.reference_to(task.torch_parts)
            call = partial(ExportParts, precision=dtype, parts=parts, options=options)
            size = EXPORTER.runtime_reserve + _FLOAT_COPIES * float32_bytes(files)
            job = ExportJob(
                f"Exporting {files.name} in {dtype}", "export-parts", call, size, cached
            )
            await export_once(job, files, settings)
        return {name: cached.folder / f"{name}.onnx" for name in task.graph_files}

    async def _quantise(self, graphs: Graphs) -> Graphs:
        settings, indices, dtype = self.route.settings, self.split[0], str(self.plan.dtype)
        cached = CachedExport.of(self.model.files, dtype, self._calibration_key(graphs))
        if not cached.is_complete():
            with tempfile.TemporaryDirectory("-edge-harness") as folder:
                async with await self.open_on_cpu(graphs) as model:
                    await model.program.record_calls(Path(folder), _CALIBRATION_CALLS)
                    for sample in self.read(indices):
                        model.answer(sample)
                path_to = resolve_helper(EXPORTER, settings).python.path_to
                paths = {name: path_to(path) for name, path in graphs.items()}
                what = f"Quantising {settings.model} to {dtype}, on {len(indices)} samples"
                what += "" if settings.data else " that are built in; give --data for your own"
                size = EXPORTER.runtime_reserve + _FLOAT_COPIES * self.model.weight_bytes
                call = partial(
                    QuantiseGraphs, precision=dtype, graphs=paths, in_7_bits=self._saturates
                )
                calls = Folder(Path(folder))
                calls.name = settings.model  # The name in error messages.
                await export_once(ExportJob(what, "quantise", call, size, cached), calls, settings)
        return {name: cached.folder / f"{name}.onnx" for name in graphs}

    @property
    def _saturates(self) -> bool:
        """Whether 8-bit products overflow their 16-bit sums, as on an x86 CPU without VNNI."""
        lacks_vnni = target_of(self.route).lacks_vnni
        return self.plan.dtype == "a8w8" and self.route.device.kind == "cpu" and lacks_vnni

    def _calibration_key(self, graphs: Graphs) -> str:
        """Return a name that changes with the graphs, the pre-processing and the samples."""
        digest = hashlib.sha256(
            json.dumps([self.model.configs.identity(), self._options, self._saturates]).encode()
        )
        for path in graphs.values():
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        for sample in self.read(self.split[0]):
            for array in sample.values():
                digest.update(array.tobytes())
        return f"calibrated-{digest.hexdigest()[:12]}"


async def open_source_model(
    task: InferenceHooks, model: TaskModel, settings: Settings
) -> SourceSession:
    """Load the model's source checkpoint. Raise Unverified if no interpreter can."""
    route, source = resolve_helper(REFERENCE, settings, quick=True), model.source
    if route.reason:
        raise Unverified(route.reason)
    assert source
    size = REFERENCE.runtime_reserve + float32_bytes(source) + task.activation_bytes(model)
    if not laptop.is_attached():
        return await load_source_model(task, source, size, settings)
    files = for_laptop(source)
    number = await laptop.ask_async(
        "open_source", task=task.name, checkpoint=files, needed_bytes=size
    )
    return _SourceOnLaptop(route, number)


async def load_source_model(
    task: InferenceHooks, source: ModelFiles, size: int, settings: Settings
) -> SourceSession:
    """Load the checkpoint on this host, with `size` bytes reserved."""
    assert task.source_model
    route = resolve_helper(REFERENCE, settings, quick=True)
    folder, options = await _fetch(task, source), task.options(source, None)
    return await _start(SourceSession(route), task.source_model, folder, options, size, [])


async def _fetch(task: InferenceHooks, checkpoint: ModelFiles) -> Path:
    await _fetch_configs(task, checkpoint)
    return await fetch_checkpoint(checkpoint)


async def _fetch_configs(task: InferenceHooks, files: ModelFiles) -> Path:
    """Download the small files that the worker code reads, and return the model's folder."""
    names = [it for it in ("config.json", *task.config_files) if files.has(it)]
    paths = await _without_blocking(lambda: list(map(files.path, names or files.weight_files())))
    return paths[0].parent


def _threads(route: ResolvedRoute) -> int:
    return route.settings.threads or usable_cores()


async def _without_blocking(function: Callable[[], T]) -> T:
    return await asyncio.wrap_future(in_daemon_thread(function))


S = TypeVar("S", bound=StepSession)


async def _start(
    session: S, part: str, folder: Path, options: dict[str, Any], size: int, hidden: list[str]
) -> S:
    route, python = session.route, session.route.python
    path = python.path_to(python.model_folder(folder))
    call = LoadPart(python.reference_to(part), path, options, _threads(route), hidden)
    return await session.start("task-part", call, reserve(route, f"The worker of {part}", size))
