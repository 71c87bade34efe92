"""What a worker needs in order to load a plan's model. An engine and its judges get the same."""

from dataclasses import dataclass
from typing import Any

from ..client.worker import Worker
from ..models.decoder import ExportedDecoder
from ..models.graphs.onnx_file import read_graph
from ..models.graphs.work import weigh_nodes
from ..planning.plan import Plan
from ..routes.resolve import ResolvedRoute
from ..sessions.placement import Placement, measure_placement
from ..sessions.trace import Trace, measure_trace
from .exporting import fetch_checkpoint, prepare_decoder
from .ort.evidence import Evidence

_FLOATS = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Loading:
    plan: Plan
    runtime: str
    """The first word of its workers' services."""
    arguments: dict[str, Any]
    decoder: ExportedDecoder | None = None
    """None where the runtime reads the checkpoint itself."""

    @property
    def preallocates_cache(self) -> bool:
        """Whether every sequence's KV cache is resident from the start."""
        return bool(self.decoder.layout["shares_cache"]) if self.decoder else self.runtime == "vllm"

    async def load_engine(self, worker: Worker) -> Placement:
        """Load the model, and measure where its warm-up ran."""
        route, (model, _, workload, _) = self.plan.route, self.plan.admission()
        arguments = {**self.arguments, "sequences": workload.max_num_seqs}
        if self.decoder is None:
            trace: Trace = await worker.call("load", Trace, "load_timeout", **arguments)
            return measure_trace(route, trace, model.architecture.layers)
        evidence: Evidence = await worker.call("load", Evidence, "load_timeout", **arguments)
        if self.runtime == "genai":
            return measure_placement(route, evidence, [])
        work = weigh_nodes(read_graph(self.decoder.graph), evidence.input_shapes)
        return measure_placement(route, evidence, work)


async def prepare_loading(plan: Plan, route: ResolvedRoute) -> Loading:
    """Download and export what is missing. `route` is the plan's own, or its judge's."""
    model, dtype, workload, budget = plan.admission()
    backend, settings, path_to = route.spec.backend, route.settings, route.python.path_to
    arguments = {
        "provider": route.provider_for_worker(),
        "threads": workload.threads,
        "max_length": workload.max_model_len,
        "chunk_tokens": workload.max_num_batched_tokens,
    }
    if backend == "ort":
        decoder = await prepare_decoder(model, dtype, route)
        if plan.uses_genai:
            arguments.update(folder=path_to(decoder.folder), on_cpu=route.uses_cpu_provider)
            return Loading(plan, "genai", arguments, decoder)
        arguments.update(graph=path_to(decoder.graph), layout=decoder.layout)
        return Loading(plan, backend, arguments, decoder)

    folder = path_to(await fetch_checkpoint(model.files))
    arguments.update(folder=folder, dtype=dtype if dtype in _FLOATS else "auto")
    if backend == "vllm":
        arguments.update(
            sequences=workload.max_num_seqs,
            kv_bytes=budget.kv_bytes,
            cuda_graphs=settings.cuda_graphs,
            compile=settings.compile,
            offload_bytes=settings.cpu_offload or 0,
        )
    return Loading(plan, backend, arguments)
