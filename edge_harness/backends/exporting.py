"""Download a checkpoint, export it and cache the export."""

import asyncio
import logging
import os
import shutil
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import filelock

from ..client.worker import Worker
from ..config.cache import CACHE_VARIABLE
from ..config.settings import Settings
from ..errors import HarnessError, Refusal, Refused, WorkerError
from ..machine import laptop
from ..machine.hardware import HOST_RAM
from ..models.exports import CachedExport
from ..models.files import ModelFiles
from ..models.laptop_repo import for_laptop
from ..models.utf8_copy import in_utf8
from ..planning.ledger import LEDGER
from ..routes.resolve import ResolvedRoute, resolve_helper
from ..routes.route import EXPORTER, Route
from ..routes.setup import build_environment
from ..worker.wire.calls import ExportCheckpoint
from .on_laptop import reference_on_laptop
from .threads import in_daemon_thread

log = logging.getLogger(__name__)


_PROGRESS_INTERVAL_S = 5.0


@dataclass(frozen=True)
class ExportJob:
    """An export that a worker makes from a checkpoint. The result is cached."""

    description: str
    service: str
    make_call: Callable[[str, str], ExportCheckpoint]
    """A function that builds the worker call from the checkpoint folder and the output folder."""
    needed_bytes: int
    cached: CachedExport


async def fetch_checkpoint(files: ModelFiles) -> Path:
    """Download the checkpoint if it is missing, and return a folder that runtimes can read."""
    return await asyncio.wrap_future(in_daemon_thread(lambda: in_utf8(files.fetch())))


async def built_helper(spec: Route, settings: Settings) -> ResolvedRoute:
    """Return a helper's route. Build its environment if no interpreter has its packages."""
    route = resolve_helper(spec, settings, quick=True)
    if route.available or os.environ.get(spec.variable("PYTHON")):
        return route
    await asyncio.wrap_future(in_daemon_thread(lambda: build_environment(spec, None)))
    return resolve_helper(spec, settings)


async def export_once(job: ExportJob, files: ModelFiles, settings: Settings) -> Path:
    """Return the folder of the export. Make the export first, unless it is in the cache."""
    cached = job.cached
    try:
        if not cached.is_complete():
            async with await _acquire_lock(cached.lock, settings.load_timeout):
                if not cached.is_complete():  # Another run may have exported it in the meantime.
                    export = _export_on_laptop if laptop.is_attached() else _export
                    await export(job, files, settings)
    except filelock.Timeout:
        raise HarnessError(
            f"Another run has locked {cached.lock} for longer than --load-timeout "
            f"({settings.load_timeout:g} s). Wait for that run, or raise --load-timeout."
        ) from None
    except OSError as error:
        raise HarnessError(
            f"Cannot write the export to {cached.folder.parent} ({error.strerror}). "
            f"Free some disk space there, or set {CACHE_VARIABLE} to another folder."
        ) from None
    return cached.folder


@asynccontextmanager
async def checkpoint_worker(
    route: ResolvedRoute, service: str, files: ModelFiles, needed_bytes: int
) -> AsyncIterator[tuple[Worker, str]]:
    """Start a worker, and yield it with the checkpoint's path as the worker sees it.

    Memory is reserved first, so a model that does not fit is never downloaded.
    """
    if laptop.is_attached():
        async with reference_on_laptop(route, files, needed_bytes) as (stand_in, folder):
            yield cast(Worker, stand_in), folder
        return
    purpose, python = f"The {service} of {files.name}", route.python
    reservation = LEDGER.reserve(purpose, {HOST_RAM: needed_bytes}, route.settings.memory_limit)
    try:
        folder = python.path_to(python.model_folder(await fetch_checkpoint(files)))
    except BaseException:
        reservation.release()
        raise
    async with await Worker.start(route, service, reservation) as worker:
        yield worker, folder


async def _export(job: ExportJob, files: ModelFiles, settings: Settings) -> None:
    cached, route = job.cached, resolve_helper(EXPORTER, settings)
    for leftover in (cached.staging, cached.folder):
        shutil.rmtree(leftover, ignore_errors=True)
    cached.staging.mkdir()
    try:
        starting = checkpoint_worker(route, job.service, files, job.needed_bytes)
        async with starting as (worker, folder):
            log.info("%s. The result will be cached in %s", job.description, cached.folder)
            reporting = asyncio.create_task(_report_progress())
            try:
                await worker.call(job.make_call(folder, route.python.path_to(cached.staging)))
            finally:
                reporting.cancel()
        cached.publish(worker.versions)
        log.info("  The export is finished.")
    except WorkerError as error:
        message = f"{files.name} could not be exported. {error}\n"
        remedy = (
            "If the exporter does not support this model, choose --route torch-cpu, or export it "
            "with another tool and give that folder as --model. Otherwise check free disk space."
        )
        raise Refused(Refusal("no_exported_graph", message, remedy)) from None
    finally:
        shutil.rmtree(cached.staging, ignore_errors=True)


async def _export_on_laptop(job: ExportJob, files: ModelFiles, _: Settings) -> None:
    """Have the laptop export the model."""
    cached = job.cached
    await laptop.ask_async(
        "export",
        description=job.description,
        service=job.service,
        call=job.make_call("", ""),
        needed_bytes=job.needed_bytes,
        checkpoint=for_laptop(files),
        entry=cached.folder.name,
        staging=str(cached.staging),
    )
    shutil.rmtree(cached.folder, ignore_errors=True)
    cached.staging.rename(cached.folder)


async def _report_progress() -> None:
    started = time.monotonic()
    while True:
        await asyncio.sleep(_PROGRESS_INTERVAL_S)
        log.info("  Exporting, %.0f s", time.monotonic() - started, extra={"progress": (0, None)})


async def _acquire_lock(path: Path, timeout_s: float) -> AbstractAsyncContextManager[object]:
    """Take a file lock. The OS releases it if this process dies, so no other run is blocked."""
    lock = filelock.AsyncFileLock(path, run_in_executor=False)
    try:
        return await lock.acquire(blocking=False)
    except filelock.Timeout:
        log.info("Waiting for another run to finish the same export")
        return await lock.acquire(timeout_s)
