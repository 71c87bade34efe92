"""What a worker needs in order to load a plan's model. An engine and its judges get the same."""

from dataclasses import dataclass

from ..client.worker import Worker
from ..models.decoder import ExportedDecoder
from ..models.graphs.onnx_file import read_graph
from ..models.graphs.work import weigh_nodes
from ..planning.plan import Plan
from ..routes.resolve import ResolvedRoute
from ..sessions.placement import Placement, measure_placement
from ..sessions.trace import measure_trace
from ..worker.wire.calls import LoadCheckpoint, LoadDecoder, LoadGenai, LoadText, LoadVllm
from ..worker.wire.evidence import Evidence, Trace
from .exporting import fetch_checkpoint, prepare_decoder

_FLOATS = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Loading:
    plan: Plan
    runtime: str
    """The first word of its workers' services."""
    call: LoadText[Evidence | Trace]
    decoder: ExportedDecoder | None = None
    """None where the runtime reads the checkpoint itself."""

    @property
    def preallocates_cache(self) -> bool:
        """Whether every sequence's KV cache is resident from the start."""
        return self.decoder.layout.shares_cache if self.decoder else self.runtime == "vllm"

    async def load_engine(self, worker: Worker) -> Placement:
        """Load the model, and measure where its warm-up ran."""
        route, evidence = self.plan.route, await worker.call(self.call)
        if isinstance(evidence, Trace):
            return measure_trace(route, evidence, self.plan.admission()[0].architecture.layers)
        if self.decoder is None or self.runtime == "genai":
            return measure_placement(route, evidence, [])
        work = weigh_nodes(read_graph(self.decoder.graph), evidence.input_shapes)
        return measure_placement(route, evidence, work)


async def prepare_loading(plan: Plan, route: ResolvedRoute) -> Loading:
    """Download and export what is missing. `route` is the plan's own, or its judge's."""
    model, dtype, workload, budget = plan.admission()
    backend, settings, path_to = route.spec.backend, route.settings, route.python.path_to
    sizes = workload.max_model_len, workload.max_num_batched_tokens, workload.max_num_seqs
    common = route.provider_for_worker(), workload.threads, *sizes
    if backend == "ort":
        decoder = await prepare_decoder(model, dtype, route)
        if plan.uses_genai:
            genai = LoadGenai(*common, path_to(decoder.folder), route.uses_cpu_provider)
            return Loading(plan, "genai", genai, decoder)
        call = LoadDecoder(*common, path_to(decoder.graph), decoder.layout)
        return Loading(plan, backend, call, decoder)

    weights = path_to(await fetch_checkpoint(model.files)), dtype if dtype in _FLOATS else "auto"
    if backend == "vllm":
        vllm = budget.kv_bytes, settings.cuda_graphs, settings.compile, settings.cpu_offload or 0
        return Loading(plan, backend, LoadVllm(*(*common, *weights, *vllm)))
    return Loading(plan, backend, LoadCheckpoint(*common, *weights))
