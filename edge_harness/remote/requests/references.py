"""Run a board's float32 references on the laptop, so that the board needs no PyTorch."""

import copy
import itertools
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ...backends.exporting import checkpoint_worker
from ...backends.on_laptop import decode_tensors, encode_tensors
from ...client.worker import Worker
from ...config.settings import Settings
from ...machine.hardware import HOST_RAM
from ...machine.resources import usable_cores
from ...models.dequantised.checkpoint import write_dequantised
from ...models.dequantised.tensors import CannotMap
from ...models.files import ModelFiles
from ...models.gguf.reading import read_gguf
from ...models.model import Model, model_in
from ...planning.ledger import LEDGER
from ...routes.resolve import resolve_helper
from ...routes.route import REFERENCE
from ...tasks.inference.hooks import InferenceHooks
from ...tasks.inference.loader import SourceSession, load_source_model
from ...tasks.task import installed_tasks
from ...worker.wire import calls
from ..board import Board
from .files import FileRequests
from .work_loop import WorkLoop

_CALLS = {
    kind.op: kind
    for kind in (
        *(calls.DescribeTokenizer, calls.LoadReference, calls.RoundActivations),
        *(calls.Generate, calls.Score, calls.ScoreSome, calls.WriteLogits),
    )
}


@dataclass(frozen=True)
class _TextReference:
    worker: Worker
    files: ModelFiles
    stack: AsyncExitStack
    folders: list[str]
    """The checkpoints that the worker may load. The board names one by its index."""


class ReferenceRequests:
    def __init__(
        self, board: Board, files: FileRequests, loop: WorkLoop, settings: Settings
    ) -> None:
        self._board, self._files, self._loop, self._settings = board, files, loop, settings
        self._numbers = itertools.count()
        self._texts: dict[int, _TextReference] = {}
        self._sources: dict[int, tuple[SourceSession, AsyncExitStack]] = {}

    def handlers(self) -> list[Callable[..., Any]]:
        return [
            *(self.free_memory, self.open_reference, self.call_reference, self.dequantise),
            *(self.open_source, self.answer_with_source, self.close),
        ]

    def free_memory(self) -> int | None:
        return LEDGER.free(HOST_RAM)

    def open_reference(self, checkpoint: dict[str, Any], needed_bytes: int) -> dict[str, Any]:
        """Start the worker of a text model's reference."""
        files, number = self._files.model_files(checkpoint), next(self._numbers)
        route = resolve_helper(REFERENCE, self._settings)
        starting = checkpoint_worker(route, "reference", files, needed_bytes)
        (worker, folder), stack = self._loop.enter(starting)
        self._texts[number] = _TextReference(worker, files, stack, [folder])
        return {"number": number, "versions": worker.versions, "folder": "0"}

    def call_reference(self, number: int, op: str, fields: dict[str, Any]) -> Any:
        reference = self._texts[number]
        call: calls.Call[Any] = msgspec.convert(fields, _CALLS[op])
        if isinstance(call, calls.DescribeTokenizer | calls.LoadReference):
            call.folder = reference.folders[int(call.folder)]
        if isinstance(call, calls.LoadReference):
            call.threads = self._settings.threads or usable_cores()
        if not isinstance(call, calls.WriteLogits):
            return self._loop.run(reference.worker.call(call))
        there, _, name = call.path.replace("\\", "/").rpartition("/")
        with tempfile.TemporaryDirectory(dir=self._files.scratch) as folder:
            call.path = reference.worker.route.python.path_to(Path(folder, name))
            self._loop.run(reference.worker.call(call))
            self._board.send(Path(folder), [name], there, "the reference's logits", is_quiet=True)
        return None

    def dequantise(self, number: int, model: dict[str, Any], gguf: list[str] | None) -> Any:
        """Write a quantised model's weights as a checkpoint that this reference can load."""
        reference, files = self._texts[number], self._files.model_files(model, gguf)
        if gguf:
            files = copy.copy(files).select(files.name, gguf)
        quantised = Model(files, read_gguf(files)) if gguf else model_in(files)
        source, folder = reference.files, Path(tempfile.mkdtemp(dir=self._files.scratch))
        reference.stack.callback(shutil.rmtree, folder, ignore_errors=True)
        try:
            tensors, blocks = write_dequantised(quantised, model_in(source), source.fetch(), folder)
        except CannotMap as error:
            return {"cannot_map": str(error)}
        reference.folders.append(reference.worker.route.python.path_to(folder))
        return {"folder": str(len(reference.folders) - 1), "tensors": tensors, "blocks": blocks}

    def open_source(self, task: str, checkpoint: dict[str, Any], needed_bytes: int) -> int:
        """Load the reference of a model that answers samples."""
        hooks = next(it for it in installed_tasks() if it.name == task)
        assert isinstance(hooks, InferenceHooks)
        files, number = self._files.model_files(checkpoint), next(self._numbers)

        @asynccontextmanager
        async def loaded() -> AsyncIterator[SourceSession]:
            async with await load_source_model(hooks, files, needed_bytes, self._settings) as it:
                yield it

        self._sources[number] = self._loop.enter(loaded())
        return number

    def answer_with_source(self, number: int, sample: str) -> str:
        session, _ = self._sources[number]
        return encode_tensors(next(session.steps("answer", decode_tensors(sample))))

    def close(self, number: int) -> None:
        stack = self._texts[number].stack if number in self._texts else self._sources[number][1]
        self._loop.run(stack.aclose())
