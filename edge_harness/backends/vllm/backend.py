"""vLLM's own engine and scheduler, inside a worker."""

from dataclasses import replace

from ...models.checkpoint import Checkpoint
from ...planning.budget import Budget, Job
from ...planning.plan import Plan
from ...planning.support import Support
from ...routes.resolve import ResolvedRoute
from ...sessions.loading import Loading
from ...worker.wire.calls import LoadVllm
from ..pytorch.routes import CPU
from ..worker_backend import WorkerBackend
from .memory import vllm_budget
from .routes import ROUTES
from .support import vllm_support


class VllmBackend(WorkerBackend):
    routes, priority = ROUTES, 2
    services = "vllm-text", "vllm-plain"
    ignored_settings = frozenset({"url", "metrics_url", "genai", "profile_dir", "provider_dir"})
    cpu_provider = CPU
    may_cache_prefixes = batches_requests = True
    pauses_streams = False

    def checkpoint_support(self, route: ResolvedRoute, checkpoint: Checkpoint) -> Support:
        return vllm_support(route.interpreter, checkpoint)

    def budget(self, job: Job) -> Budget:
        if isinstance(job.weights, Checkpoint):
            return vllm_budget(job, job.weights)
        return super().budget(job)

    async def prepare(self, plan: Plan, route: ResolvedRoute) -> Loading:
        loading, settings = await super().prepare(plan, route), route.settings
        call = LoadVllm(
            **vars(loading.call),
            kv_bytes=plan.admission()[-1].kv_bytes,
            cuda_graphs=settings.cuda_graphs,
            compile=settings.compile,
            offload_bytes=settings.cpu_offload or 0,
        )
        return replace(loading, call=call, preallocates_cache=True)
