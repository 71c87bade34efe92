"""PyTorch: transformers for text, and exported programs for graphs."""

from typing import TYPE_CHECKING

from ...models.checkpoint import Checkpoint
from ...planning.budget import Budget, Job
from ...planning.support import Support
from ...routes.resolve import ResolvedRoute
from ..support import transformers_support
from ..worker_backend import WorkerBackend
from .memory import transformers_budget
from .routes import CPU, ROUTES

if TYPE_CHECKING:
    from .graph import PyTorchGraphSession
    from .program import PyTorchProgramSession


class PyTorchBackend(WorkerBackend):
    routes, priority = ROUTES, 1
    services = "torch-text", "torch-plain"
    ignored_settings = WorkerBackend.ignored_settings | {"provider_dir"}
    cpu_provider, graph_family = CPU, "pt"

    def checkpoint_support(self, route: ResolvedRoute, checkpoint: Checkpoint) -> Support:
        return transformers_support(route.interpreter, checkpoint)

    def budget(self, job: Job) -> Budget:
        if isinstance(job.weights, Checkpoint):
            return transformers_budget(job, job.weights)
        return super().budget(job)

    def graph_session(self) -> "type[PyTorchGraphSession]":
        from .graph import PyTorchGraphSession

        return PyTorchGraphSession

    def program_session(self) -> "type[PyTorchProgramSession]":
        from .program import PyTorchProgramSession

        return PyTorchProgramSession
