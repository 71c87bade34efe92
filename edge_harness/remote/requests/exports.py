"""Export a model on the laptop, into the laptop's cache, and send the result to a board."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from ...backends.exporting import ExportJob, export_once
from ...config.cache import cache_folder
from ...config.settings import Settings
from ...errors import BadInput, Refusal
from ...models.exports import CachedExport
from ...models.files import Folder
from ...routes.resolve import resolve_helper
from ...routes.route import EXPORTER, REFERENCE
from ...tasks.task import installed_tasks
from ...worker.wire.calls import CutProbe, ExportCheckpoint, ExportDecoder
from ...worker.wire.inference import ExportParts, QuantiseGraphs
from ..board import Board
from .files import FileRequests
from .work_loop import WorkLoop

_CALLS: dict[str, type[ExportCheckpoint]] = {
    "export": ExportDecoder,
    "probe-cut": CutProbe,
    "export-parts": ExportParts,
    "quantise": QuantiseGraphs,
}


class ExportRequests:
    def __init__(
        self, board: Board, files: FileRequests, loop: WorkLoop, settings: Settings
    ) -> None:
        self._board, self._files, self._loop, self._settings = board, files, loop, settings

    def handlers(self) -> list[Callable[..., Any]]:
        return [self.helper_refusal, self.export]

    def helper_refusal(self, name: str) -> Refusal | None:
        """Return why the laptop cannot run the exporter or the reference, if it cannot."""
        spec = EXPORTER if name == EXPORTER.name else REFERENCE
        refusal = resolve_helper(spec, self._settings, quick=True).refusal
        return refusal and replace(refusal, message=f"On the laptop, {refusal.message}")

    def export(
        self,
        description: str,
        service: str,
        call: dict[str, Any],
        needed_bytes: int,
        checkpoint: dict[str, Any],
        entry: str,
        staging: str,
    ) -> None:
        """Fill the board's folder `staging`. `entry` is the export's name in the board's cache."""
        files, wanted = self._files.model_files(checkpoint), self._local_call(service, call)
        if not re.fullmatch(r"[\w.-]+-[0-9a-f]{16}", entry):
            raise BadInput(f"{entry!r:.80} is not the name of an export.")
        cached = CachedExport(cache_folder() / "exports" / entry)
        if not (isinstance(files, Folder) and files.folder.is_relative_to(self._files.scratch)):
            cached = cached.with_key_of(files)  # Other boards and local runs share this entry.

        def make_call(folder: str, output: str) -> ExportCheckpoint:
            return replace(wanted, checkpoint=folder, output=output)

        job = ExportJob(
            self._board.shortened(description), service, make_call, needed_bytes, cached
        )
        folder = self._loop.run(export_once(job, files, self._settings))
        self._board.send(folder, None, staging, "the export")

    def _local_call(self, service: str, fields: dict[str, Any]) -> ExportCheckpoint:
        call = msgspec.convert(fields, _CALLS[service])
        if isinstance(call, QuantiseGraphs):
            if odd := [name for name in call.graphs if not re.fullmatch(r"\w[\w.-]*", name)]:
                raise BadInput(f"{odd[0]!r:.80} is not the name of a graph.")
            call.graphs = {name: str(self._local_file(it)) for name, it in call.graphs.items()}
        # `parts` names code to run, so a board may only choose among the installed tasks.
        known = [getattr(task, "torch_parts", None) for task in installed_tasks()]
        if isinstance(call, ExportParts) and call.parts not in known:
            raise BadInput(f"No task on the laptop exports with {call.parts}.")
        return call

    def _local_file(self, path: str) -> Path:
        folder, _, name = path.replace("\\", "/").rpartition("/")
        return self._files.local_copy(folder) / name
