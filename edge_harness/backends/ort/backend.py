"""ONNX Runtime: exported decoders, onnxruntime-genai folders and ONNX graphs."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import Refusal
from ...models.checkpoint import Checkpoint
from ...models.decoder import GENAI_CONFIG, ExportedDecoder
from ...models.exports import CachedExport
from ...models.files import ModelFiles
from ...models.gguf.weights import GgufWeights
from ...models.model import Model
from ...planning.budget import Budget, Job
from ...planning.plan import Plan
from ...planning.support import Support
from ...routes.resolve import ResolvedRoute, resolve_helper
from ...routes.route import EXPORTER
from ...sessions.loading import Loading
from ..worker_backend import WorkerBackend
from .memory import decoder_budget, export_bytes
from .routes import CPU_PROVIDER, ROUTES, export_target
from .support import export_support

if TYPE_CHECKING:
    from ..samples import SampleGraph
    from .cuts import OrtCutSession
    from .graph import OrtGraphSession
    from .program import OrtProgramSession


class OrtBackend(WorkerBackend):
    routes, priority = ROUTES, 0
    cpu_provider, graph_family = CPU_PROVIDER, "onnx"
    keeps_dtype = False
    ignored_settings = WorkerBackend.ignored_settings - {"genai", "profile_dir"}

    def text_refusal(self, route: ResolvedRoute) -> Refusal | None:
        genai_config = Path(os.path.expanduser(route.settings.model), GENAI_CONFIG)
        if export_target(route) or os.path.isfile(genai_config):
            return None
        return route.refusing(
            "no_exported_graph",
            "this provider cannot run the decoder that the harness exports.",
            "Give an onnxruntime-genai folder that was prepared for this device as --model.",
        )

    def format_problem(self, route: ResolvedRoute, model: Model) -> tuple[str, str] | None:
        if isinstance(model.weights, GgufWeights):
            return super().format_problem(route, model)
        own, kind = route.spec.provider and route.spec.provider.name, route.device.kind
        named = model.weights.prepared_for if isinstance(model.weights, ExportedDecoder) else ()
        for provider, device in sorted(named):
            if provider != own and not route.uses_cpu_provider:
                remedy = "Choose that provider's --route, or give a folder prepared for this one."
                return f"{model.files.name} was prepared for {provider}, not for {own}.", remedy
            if provider == own and device != kind.partition("_")[0]:
                problem = f"sets {provider} to run on {device.upper()}, not on {kind}."
                remedy = f"Choose that device with --device, or give a folder prepared for {kind}."
                return f"{model.files.name} {problem}", remedy
        return None

    def checkpoint_support(self, route: ResolvedRoute, checkpoint: Checkpoint) -> Support:
        exporter = resolve_helper(EXPORTER, route.settings, quick=True)
        return export_support(exporter.interpreter, checkpoint)

    def budget(self, job: Job) -> Budget:
        is_quantised = isinstance(job.weights, Checkpoint) and job.weights.quantisation
        if is_quantised or isinstance(job.weights, GgufWeights):
            return super().budget(job)
        return decoder_budget(job)

    def export_bytes(self, job: Job, files: ModelFiles) -> int | None:
        if not ((target := export_target(job.route)) and isinstance(job.weights, Checkpoint)):
            return None
        is_cached = CachedExport.of(files, job.dtype, target).is_complete()
        return None if is_cached else export_bytes(job.weights, job.dtype)

    async def prepare(self, plan: Plan, route: ResolvedRoute) -> Loading:
        from .decoder import prepare_decoder

        return await prepare_decoder(plan, route, _uses_genai(plan))

    def may_need_its_device(self, plan: Plan) -> bool:
        return _uses_genai(plan)

    def write_sample(self, route: ResolvedRoute, folder: Path) -> "SampleGraph":
        from .sample import write_matmul

        return write_matmul(folder, route.probe_format)

    def graph_session(self) -> "type[OrtGraphSession]":
        from .graph import OrtGraphSession

        return OrtGraphSession

    def cut_session(self) -> "type[OrtCutSession]":
        from .cuts import OrtCutSession

        return OrtCutSession

    def program_session(self) -> "type[OrtProgramSession]":
        from .program import OrtProgramSession

        return OrtProgramSession


def _uses_genai(plan: Plan) -> bool:
    """Return whether onnxruntime-genai runs the decoder, instead of the harness's own loop."""
    weights = plan.model and plan.model.weights
    needs_genai = isinstance(weights, ExportedDecoder) and weights.needs_genai
    return needs_genai or plan.route.settings.genai or not export_target(plan.route)
