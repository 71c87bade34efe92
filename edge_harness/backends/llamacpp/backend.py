"""The backend that runs GGUF models in a llama-server of its own."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ...config.settings import Settings
from ...errors import BadInput
from ...models.gguf.names import is_gguf
from ...models.gguf.weights import GgufWeights
from ...models.model import Model
from ...planning.budget import Budget, Job
from ...planning.plan import Plan
from ...routes.diagnosis import Finding, check_device, failed_step
from ...routes.resolve import ResolvedRoute
from ...routes.route import Route
from ...sessions.session import Observable
from ..backend import Backend
from .devices import LlamaRoute, resolve_program
from .program import install
from .routes import CPU, ROUTES

if TYPE_CHECKING:
    from ...machine.devices.survey import Survey
    from ...sessions.text import TextEngine
    from ..samples import SampleText


class LlamaCppBackend(Backend):
    routes, priority = ROUTES, 4
    observes = frozenset({Observable.LOADING, Observable.PLACEMENT, Observable.MEMORY})
    ignored_settings = frozenset({
        "url", "metrics_url", "genai", "provider_dir", "profile_dir", "worker_address",
        "cuda_graphs", "compile", "cpu_offload", "close_timeout",
    })  # fmt: skip
    cpu_provider = CPU
    is_server = True

    def is_for(self, model: str) -> bool:
        return is_gguf(model)

    def resolve(self, spec: Route, settings: Settings, quick: bool) -> ResolvedRoute:
        return resolve_program(spec, settings)

    def set_up(self, spec: Route, python: str | None) -> str:
        if python:
            raise BadInput(f"{spec.name} runs a program, not a Python. Leave out --python.")
        return install(spec)

    def check_install(self, route: ResolvedRoute, host: "Survey") -> Iterator[Finding]:
        if not isinstance(route, LlamaRoute):
            yield failed_step("runtime", route)
            return
        yield Finding("runtime", "passed", f"{route.program}, build {route.build}")
        yield check_device(route)

    def write_sample(self, route: ResolvedRoute, folder: Path) -> "SampleText":
        from .sample import write_counting_gguf

        return write_counting_gguf(folder)

    def format_problem(self, route: ResolvedRoute, model: Model) -> tuple[str, str] | None:
        name, cache_type = model.files.name, route.settings.kv_dtype
        if not isinstance(model.weights, GgufWeights):
            message = f"{name} is not a GGUF model, so {route.name} cannot load it."
            return message, "Give --model as FILE.gguf, or as a hub repository's REPO:QUANT."
        from .memory import cache_block

        if (width := model.architecture.head_dim) % (values := cache_block(route.settings)[0]):
            message = (
                f"{cache_type} has blocks of {values} values, and a head of {name} has {width}."
            )
            return message, "Leave out --kv-dtype."
        return None

    def budget(self, job: Job) -> Budget:
        if not isinstance(job.weights, GgufWeights):
            return super().budget(job)
        from .memory import llama_budget

        return llama_budget(job, job.weights)

    async def open_text(self, plan: Plan) -> "TextEngine":
        from .session import start_engine

        return await start_engine(plan)
