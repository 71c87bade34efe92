"""Export a checkpoint to an ONNX decoder, and describe how a worker loads it."""

from dataclasses import replace
from functools import partial

from ...models.checkpoint import Checkpoint
from ...models.decoder import ExportedDecoder
from ...models.exported import read_exported
from ...models.exports import CachedExport
from ...models.files import Folder
from ...models.graphs.onnx_file import read_graph
from ...models.graphs.work import weigh_nodes
from ...models.model import Model
from ...planning.budget import Job
from ...planning.plan import Plan
from ...planning.target import target_of
from ...routes.resolve import ResolvedRoute
from ...sessions.loading import Loading
from ...sessions.placement import Placement
from ...worker.wire.calls import ExportDecoder, LoadDecoder, LoadGenai
from ...worker.wire.evidence import Evidence
from ..exporting import ExportJob, export_once
from ..worker_backend import text_arguments
from .memory import decoder_budget, export_bytes
from .placement import measure_placement
from .routes import export_target

_PRECISIONS = {"float32": "fp32", "float16": "fp16", "int4": "int4"}
_INTEL_NPU = ("OpenVINOExecutionProvider", "npu")


async def prepare_decoder(plan: Plan, route: ResolvedRoute, with_genai: bool) -> Loading:
    """Export the model if needed, and return how a worker loads the decoder."""
    model, dtype, workload, _ = plan.admission()
    decoder = await _get_decoder(model, dtype, plan.route)

    def measure(evidence: Evidence) -> Placement:
        work = [] if with_genai else weigh_nodes(read_graph(decoder.graph), evidence.input_shapes)
        placement = measure_placement(route, evidence, work)
        if placement.fraction and _INTEL_NPU in decoder.prepared_for and not decoder.is_precompiled:
            return placement.unmeasured(
                "OpenVINO silently uses the CPU if this graph does not compile for the NPU; "
                "give a folder whose graph is an EPContext node"
            )
        return placement

    common, folder = text_arguments(plan, route), route.python.model_folder(decoder.folder)
    path_to = route.python.path_to
    plain_job = Job(route, decoder, dtype, replace(workload, max_num_seqs=1), target_of(route))
    rest = measure, decoder.layout.shares_cache, decoder_budget(plain_job, growing_cache=True)
    export = Model(Folder(decoder.folder), decoder)
    if with_genai:
        switch = decoder.layout.rope_switch
        genai_call = LoadGenai(*common, path_to(folder), route.uses_cpu_provider, switch)
        return Loading(("genai-text", "genai-plain"), genai_call, *rest, export)
    graph = folder / decoder.graph.relative_to(decoder.folder)
    call = LoadDecoder(*common, path_to(graph), decoder.layout)
    return Loading(("ort-text", "ort-plain"), call, *rest, export)


async def _get_decoder(model: Model, dtype: str, route: ResolvedRoute) -> ExportedDecoder:
    if isinstance(model.weights, ExportedDecoder):
        return model.weights
    assert isinstance(model.weights, Checkpoint)
    target = export_target(route)
    job = ExportJob(
        f"Exporting {model.files.name} to ONNX in {dtype}",
        "export",
        partial(ExportDecoder, precision=_PRECISIONS[dtype], target=target),
        export_bytes(model.weights, dtype),
        CachedExport.of(model.files, dtype, target),
    )
    return read_exported(Folder(await export_once(job, model.files, route.settings)))
