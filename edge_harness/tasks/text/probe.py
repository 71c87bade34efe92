"""The probe: two graphs cut from the real model, which test an accelerator quickly."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from ...backends.exporting import ExportJob, export_once
from ...config.settings import Settings
from ...errors import Refused, Unverified
from ...models.checkpoint import Checkpoint
from ...models.exports import CachedExport
from ...models.graphs.graph_file import GraphFile
from ...models.graphs.options import GraphOptions
from ...models.model import Model, read_model
from ...models.tokenizer import Tokenizer
from ...planning.budget import reference_bytes
from ...routes.resolve import ResolvedRoute, masked
from ...worker.wire.calls import CutProbe
from ..graph.place import GraphReport, admit, time_and_compare
from ..outputs import OutputCheck, check_outputs, least_snr_db
from .prompt_set import twelve_prompts

_PARTS = ("mlp", "head")
_CALIBRATION_TOKENS = 513


@dataclass(frozen=True)
class ProbePart:
    name: str
    report: GraphReport
    """The part's placement, and its outputs compared with those of the same file on the CPU."""
    against_source: list[OutputCheck]
    """The part's outputs compared with those of the float32 source model."""


async def run_probe(route: ResolvedRoute, runs_text: bool) -> list[ProbePart]:
    """Cut and run the probe. Return no parts if the route needs no probe.

    Raise Unverified if no probe can be cut from the model.
    """
    precision, settings = route.probe_format, route.settings
    if precision is None:
        return []
    if refusal := masked(route):
        raise Refused(refusal)
    model = read_model(settings.model)
    source = read_model(settings.reference) if settings.reference else model
    if runs_text and not model.is_source:  # The decoder is checked too, so the source will do.
        model = source
    folder = await _cut(model, precision, settings, "--reference" if runs_text else "--model")
    source_folder = await _cut(source, precision, settings, "--reference")

    parts = []
    for part in _PARTS:
        options = GraphOptions(
            inputs=folder / f"{part}-inputs.npz", component=part, source_model=model.files.name
        )
        graph = GraphFile(folder / f"{part}.onnx", options)
        report, against_source = GraphReport(graph.identity), []
        few_runs = replace(route, settings=replace(settings, runs=settings.runs or 3))
        if session := await admit(few_runs, graph, report):
            async with session:
                await time_and_compare(session, None, report, then_close=True)
            with np.load(source_folder / f"{part}-source.npz") as expected:
                least_db = least_snr_db(route, *graph.precisions)
                against_source = check_outputs(session.outputs, dict(expected), least_db)
        parts.append(ProbePart(part, report, against_source))
    return parts


async def _cut(model: Model, precision: str, settings: Settings, option: str) -> Path:
    files = model.files
    if not model.is_source:
        raise Unverified(f"No probe can be cut from {files.name}. Give its checkpoint as {option}.")
    prompts = sorted(twelve_prompts(Tokenizer(files)).values(), key=len)
    limit = min(_CALIBRATION_TOKENS, model.architecture.context_limit)
    tokens = [token for prompt in prompts for token in prompt][:limit]
    assert isinstance(model.weights, Checkpoint)
    job = ExportJob(
        f"Cutting a probe from {files.name} in {precision}",
        "probe-cut",
        partial(CutProbe, precision=precision, tokens=tokens),
        reference_bytes(model.weights, len(tokens), len(tokens)),
        CachedExport.of(files, precision, "probe"),
    )
    try:
        return await export_once(job, files, settings)
    except Refused as refused:
        raise Unverified(f"No probe could be cut. {refused}") from None
