"""Bring a model to where a worker can load it: download it, and export it once."""

import asyncio
import logging
import shutil
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import filelock

from ..client.worker import Worker
from ..config.cache import CACHE_VARIABLE
from ..config.settings import Settings
from ..errors import HarnessError, Refusal, Refused, WorkerError
from ..machine.hardware import HOST_RAM
from ..models.exports import CachedExport
from ..models.files import ModelFiles
from ..planning.ledger import LEDGER
from ..routes.resolve import ResolvedRoute, resolve_helper
from ..routes.route import EXPORTER
from ..worker.wire.calls import ExportCheckpoint
from .threads import in_daemon_thread

log = logging.getLogger(__name__)


_PROGRESS_INTERVAL_S = 5.0


@dataclass(frozen=True)
class ExportJob:
    """Something that a worker makes from a checkpoint, once."""

    description: str
    service: str
    make_call: Callable[[str, str], ExportCheckpoint]
    """Takes the checkpoint's folder and the output folder."""
    needed_bytes: int
    cached: CachedExport


async def fetch_checkpoint(files: ModelFiles) -> Path:
    return await asyncio.wrap_future(in_daemon_thread(files.fetch))


async def export_once(job: ExportJob, files: ModelFiles, settings: Settings) -> Path:
    """Return the folder of the export. Make the export first, unless it is in the cache."""
    cached = job.cached
    try:
        if not cached.is_complete():
            async with _holding(cached.lock, settings.load_timeout):
                if not cached.is_complete():  # Another run may have made it while we waited.
                    await _make(job, files, settings)
    except OSError as error:
        raise HarnessError(
            f"Cannot write the export to {cached.folder.parent} ({error.strerror}). "
            f"Make room there, or set {CACHE_VARIABLE} to another folder."
        ) from None
    return cached.folder


@asynccontextmanager
async def checkpoint_worker(
    route: ResolvedRoute, service: str, files: ModelFiles, needed_bytes: int
) -> AsyncIterator[tuple[Worker, str]]:
    """A worker, and the checkpoint's folder as it sees it. Memory is reserved before a download."""
    purpose, python = f"The {service} of {files.name}", route.python
    reservation = LEDGER.reserve(purpose, {HOST_RAM: needed_bytes}, route.settings.memory_limit)
    try:
        folder = python.path_to(await fetch_checkpoint(files))
    except BaseException:
        reservation.release()
        raise
    async with await Worker.start(route, service, reservation) as worker:
        yield worker, folder


async def _make(job: ExportJob, files: ModelFiles, settings: Settings) -> None:
    cached, route = job.cached, resolve_helper(EXPORTER, settings)
    for leftover in (cached.staging, cached.folder):
        shutil.rmtree(leftover, ignore_errors=True)
    cached.staging.mkdir()
    try:
        starting = checkpoint_worker(route, job.service, files, job.needed_bytes)
        async with starting as (worker, folder):
            log.info("%s, once, into %s", job.description, cached.folder)
            reporting = asyncio.create_task(_report_progress(worker))
            try:
                await worker.call(job.make_call(folder, route.python.path_to(cached.staging)))
            finally:
                reporting.cancel()
        cached.publish(worker.versions)
        log.info("  The export is finished.")
    except WorkerError as error:
        raise Refused(
            Refusal(
                "no_exported_graph",
                f"{files.name} could not be exported. {error}\n",
                "If the builder does not take this model, choose --route torch-cpu, or export it "
                "another way and give that folder as --model. Otherwise check the disk's room.",
            )
        ) from None
    finally:
        shutil.rmtree(cached.staging, ignore_errors=True)


async def _report_progress(worker: Worker) -> None:
    started = time.monotonic()
    while True:
        await asyncio.sleep(_PROGRESS_INTERVAL_S)
        line = worker.last_line() or "starting"
        log.info("  %.0f s: %.90s", time.monotonic() - started, line, extra={"progress": (0, None)})


@asynccontextmanager
async def _holding(path: Path, patience_s: float) -> AsyncIterator[None]:
    """A lock that the OS frees when its holder dies, so a killed run blocks no other."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path)
    deadline, announced = time.monotonic() + patience_s, False
    while True:
        try:
            lock.acquire(blocking=False)
            break
        except filelock.Timeout:
            if time.monotonic() > deadline:
                raise HarnessError(
                    f"Another run has held {path} for longer than --load-timeout "
                    f"({patience_s:g} s). Let it finish, or raise that."
                ) from None
            if not announced:
                log.info("Waiting for another run to finish the same export")
                announced = True
            await asyncio.sleep(0.25)
    try:
        yield
    finally:
        lock.release()
