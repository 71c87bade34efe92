"""The base of every backend whose runtime runs in a worker process."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..config.settings import Settings
from ..models.checkpoint import VALUE_BYTES
from ..planning.plan import Plan
from ..planning.target import reserve
from ..routes.diagnosis import Finding, check_worker_install
from ..routes.resolve import ResolvedRoute, resolve_worker
from ..routes.route import ENGINE_FEATURES, Route
from ..sessions.loading import Loading
from ..sessions.session import Observable
from ..worker.wire.calls import LoadCheckpoint
from ..worker.wire.device import ProviderChoice
from .backend import Backend

if TYPE_CHECKING:
    from ..machine.devices.survey import Survey
    from ..sessions.scorer import Scorer
    from ..sessions.text import TextEngine
    from .samples import SampleGraph, SampleText


class WorkerBackend(Backend):
    """A backend that runs in a worker.

    By default, the worker loads a safetensors checkpoint and measures placement with an operator
    trace.
    """

    services: tuple[str, str]
    """The worker services of the engine and of the plain runtime, as `/path/file.py:Class`."""
    observes = frozenset(Observable)
    ignored_settings = frozenset({"url", "metrics_url", "genai", "profile_dir", *ENGINE_FEATURES})
    may_cache_prefixes = batches_requests = False
    pauses_streams = True

    def resolve(self, spec: Route, settings: Settings, quick: bool) -> ResolvedRoute:
        return resolve_worker(spec, settings, quick)

    def check_install(self, route: ResolvedRoute, host: "Survey") -> Iterable[Finding]:
        return check_worker_install(route, host)

    def write_sample(self, route: ResolvedRoute, folder: Path) -> "SampleGraph | SampleText":
        from .samples import write_counting_model

        return write_counting_model(folder)

    async def prepare(self, plan: Plan, route: ResolvedRoute) -> Loading:
        """Download or export missing files, and return how a worker loads the model.

        `route` is the plan's route, or the route of its reference.
        """
        from ..sessions.trace import measure_trace
        from .exporting import fetch_checkpoint

        model, dtype, _, _ = plan.admission()
        folder = route.python.path_to(
            route.python.model_folder(await fetch_checkpoint(model.files))
        )
        call = LoadCheckpoint(
            *text_arguments(plan, route), folder, dtype if dtype in VALUE_BYTES else "auto"
        )
        return Loading(
            self.services, call, partial(measure_trace, route, layers=model.architecture.layers)
        )

    async def open_text(self, plan: Plan) -> "TextEngine":
        from ..sessions.worker_text import WorkerEngine

        return await WorkerEngine(plan).load(await self.prepare(plan, plan.route))

    @asynccontextmanager
    async def open_plain(self, plan: Plan, on_cpu: bool) -> AsyncIterator["Scorer"]:
        from ..client.worker import Worker
        from ..sessions.scorer import Scorer

        route = plan.route.as_reference(on_cpu)
        loading = await self.prepare(plan, route)
        budget = loading.plain_budget or plan.admission()[-1]
        reservation = reserve(route, "The plain runtime", budget.peak_bytes, budget.host_bytes)
        async with await Worker.start(route, loading.services[1], reservation) as worker:
            await worker.call(loading.call)
            yield Scorer("its own file on the CPU" if on_cpu else "the plain runtime", worker)


def text_arguments(plan: Plan, route: ResolvedRoute) -> tuple[ProviderChoice, int, int, int, int]:
    """Return the arguments that every LoadText call starts with."""
    _, _, workload, _ = plan.admission()
    sizes = workload.max_model_len, workload.max_num_batched_tokens, workload.max_num_seqs
    return route.provider_for_worker(), workload.threads, *sizes
