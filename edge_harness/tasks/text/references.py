"""Second opinions on an engine's tokens, each from a worker of its own."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from ...backends.exporting import checkpoint_worker
from ...backends.loading import prepare_loading
from ...client.worker import Worker
from ...config.settings import Settings
from ...errors import Unverified
from ...machine.resources import usable_cores
from ...models.checkpoint import Checkpoint
from ...models.model import Model, read_model
from ...planning.budget import engine_budget, reference_bytes
from ...planning.plan import Plan
from ...planning.target import reserve, target_of
from ...routes.resolve import resolve_helper
from ...routes.route import REFERENCE
from ...worker.wire.calls import Generate, LoadReference, Score, Scores


@dataclass(frozen=True)
class Judge:
    name: str
    worker: Worker

    async def generate(self, prompt: list[int], count: int) -> list[int]:
        return await self.worker.call(Generate(prompt, count))

    async def score(self, prompt: list[int], tokens: list[int]) -> Scores:
        return await self.worker.call(Score(prompt, tokens))


@asynccontextmanager
async def plain_runtime(plan: Plan, on_cpu: bool = False) -> AsyncIterator[Judge]:
    """The plan's model file, settings, chunks and threads, without the engine's decode loop."""
    _, dtype, workload, budget = plan.admission()
    route = plan.route.as_judge(on_cpu)
    loading = await prepare_loading(plan, route)
    if loading.decoder:
        alone = replace(workload, max_num_seqs=1)
        budget = engine_budget(
            route, loading.decoder, dtype, alone, target_of(route), growing_cache=True
        )
    reservation = reserve(route, "The plain runtime", budget.peak_bytes, budget.host_bytes)
    async with await Worker.start(route, f"{loading.runtime}-plain", reservation) as worker:
        await worker.call(loading.call)
        yield Judge("its own file on the CPU" if on_cpu else "the plain runtime", worker)


def read_source(settings: Settings, model: Model | None) -> Model:
    """--reference, or else the model itself. Unverified unless it can be the model's source."""
    source = model if model and not settings.reference else read_model(str(settings.reference))
    name = source.files.name
    if not source.is_source:
        raise Unverified(f"{name} is not an unquantised checkpoint, so the source is unknown.")
    if model and source.architecture.vocabulary != model.architecture.vocabulary:
        raise Unverified(f"{name} has another vocabulary, so it is not this model's source.")
    return source


@asynccontextmanager
async def source_model(
    source: Model, settings: Settings, tokens: int, judged_tokens: int
) -> AsyncIterator[Judge]:
    """The checkpoint in float32, with room for `tokens` of which `judged_tokens` are scored."""
    assert isinstance(source.weights, Checkpoint)
    needed = reference_bytes(source.weights, tokens, judged_tokens)
    route, threads = resolve_helper(REFERENCE, settings), settings.threads or usable_cores()
    async with checkpoint_worker(route, "reference", source.files, needed) as (worker, folder):
        await worker.call(LoadReference(folder, threads))
        yield Judge(f"{source.files.name} in float32", worker)
