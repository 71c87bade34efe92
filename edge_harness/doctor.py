"""Check a route step by step, and describe the host for a bug report."""

import asyncio
import os
import platform
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from .backends.samples import SampleGraph, SampleText
from .config.secrets import scrub, secret_values
from .config.settings import Settings
from .errors import HarnessError, Refusal, Refused, Unverified
from .machine import windows
from .machine.devices.survey import Survey
from .models.graphs.graph_file import GraphFile
from .models.graphs.options import GraphOptions
from .planning.planner import make_plan
from .routes.diagnosis import Finding, Status, until_failure
from .routes.provenance import harness_version
from .routes.resolve import ResolvedRoute
from .sessions.text import load_engine
from .tasks.graph.place import GraphReport, admit, time_and_compare

STEPS = ("driver", "interpreter", "runtime", "provider", "device", "model")

_NEW_TOKENS = 8
_REPORT_IT = "Update the device's driver. If that does not help, report it with --output FILE."
# These settings describe the user's own model, so the sample gets their defaults.
_MODEL_SETTINGS = ("dtype", "max_model_len", "max_num_seqs", "tokenizer", "only", "reference")
_SHOWN_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HIP_VISIBLE_DEVICES")


def diagnose(route: ResolvedRoute, host: Survey) -> Iterator[Finding]:
    """Yield a finding for each of STEPS. The steps after a failure are not run."""
    remaining = list(STEPS)
    for finding in until_failure(_findings(route, host)):
        while (step := remaining.pop(0)) != finding.step:
            yield Finding(step, "not applicable")
        yield finding
    yield from (Finding(step, "not run") for step in remaining)


def _findings(route: ResolvedRoute, host: Survey) -> Iterator[Finding]:
    yield from route.spec.backend.check_install(route, host)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        sample = route.spec.backend.write_sample(route, Path(folder))
        try:
            with asyncio.Runner() as runner:
                # Avoid `runner.run`: it turns Ctrl-C into a cancellation, which a graph ignores.
                finding = runner.get_loop().run_until_complete(_run_sample(route, sample))
        except Refused as refused:
            finding = _from_refusal(refused.refusals[-1])
        except Unverified as error:
            finding = Finding("model", "unverified", str(error))
        except HarnessError as error:
            remedy = "Fix the cause above, or report it with --output FILE."
            finding = Finding("model", "failed", str(error), remedy)
    yield finding


def _from_refusal(refusal: Refusal) -> Finding:
    # Neither code shows a fault: the backend takes other formats, or nothing could be observed.
    is_unknown = refusal.code in ("weight_format_unsupported", "placement_unverified")
    status: Status = "unverified" if is_unknown else "failed"
    return Finding("model", status, refusal.message.strip(), refusal.remedy)


async def _run_sample(route: ResolvedRoute, sample: SampleGraph | SampleText) -> Finding:
    defaults = Settings()
    settings = replace(route.settings, **{it: getattr(defaults, it) for it in _MODEL_SETTINGS})
    if isinstance(sample, SampleGraph):
        return await _run_graph(replace(route, settings=replace(settings, runs=1)), sample)
    settings = replace(settings, model=sample.model, emulated_text=True)
    return await _run_text(replace(route, settings=settings), sample)


async def _run_graph(route: ResolvedRoute, sample: SampleGraph) -> Finding:
    graph = GraphFile(sample.path, GraphOptions())
    report = GraphReport(graph.identity)
    if not (session := await admit(route, graph, report)):
        return replace(_from_refusal(report.refusals[-1]), facts=asdict(report))
    async with session:
        await time_and_compare(session, None, report, then_close=True)
    outputs = f"{', '.join(map(str, report.outputs))}, compared with {report.compared_with}"
    detail, facts = f"a tiny {graph.format} graph: {report.placement}; {outputs}", asdict(report)
    if report.wrong_outputs():
        return Finding("model", "failed", f"wrong output from {detail}.", _REPORT_IT, facts)
    status: Status = "unverified" if report.unchecked_outputs() else "passed"
    return Finding("model", status, detail, facts=facts)


async def _run_text(route: ResolvedRoute, sample: SampleText) -> Finding:
    if not (plan := make_plan(route)).admitted:
        raise Refused(*plan.refusals)
    count = len(sample.expected) if sample.expected else _NEW_TOKENS
    async with await load_engine(plan) as engine:
        stream = await (
            await engine.submit(sample.prompt, max_tokens=count, with_ids=bool(sample.expected))
        ).finish()
    placement, generated = engine.placement, stream.usage.completion_tokens
    facts = {"versions": engine.versions, "placement": placement and asdict(placement)}
    if sample.expected and stream.token_ids != sample.expected:
        detail = f"a tiny model gave the tokens {stream.token_ids}, not {sample.expected}."
        return Finding("model", "failed", detail, _REPORT_IT, facts)
    if not generated:
        detail = f"{sample.model} generated no token."
        return Finding("model", "failed", detail, "Check the backend's log.", facts)
    what = "a tiny model" if sample.expected else sample.model
    detail = f"{what} generated {generated} {'correct ' * bool(sample.expected)}tokens"
    detail += f"; {placement}" if placement else ""
    if placement and placement.fraction is None:
        return Finding("model", "unverified", detail, "Update the runtime.", facts)
    if placement and not placement.is_at_least(route.settings.min_placement):
        return Finding("model", "failed", f"{detail}.", _REPORT_IT, facts)
    return Finding("model", "passed", detail, engine.advice, facts)


def describe_host(host: Survey) -> dict[str, Any]:
    """Describe the host for a bug report, without its name or its devices' serial numbers."""
    return {
        "harness": harness_version(),
        "python": platform.python_version(),
        "os": platform.platform(),
        "wsl": windows.in_wsl(),
        "devices": [asdict(replace(device, uuid=None)) for device in host.devices],
        "variables": {name: os.environ[name] for name in _SHOWN_VARIABLES if name in os.environ},
    }


def without_secrets(data: Any, routes: Sequence[ResolvedRoute]) -> Any:
    """Hide the secrets and the user's home folder in every text of JSON-like data."""
    options = [route.spec.provider.options for route in routes if route.spec.provider]
    secrets = secret_values(*(route.spec.env for route in routes), *options)
    # A Windows worker's paths have the user's name too, even under WSL.
    homes = [r"(?:[A-Za-z]:|/mnt/[a-z])[\\/]+Users[\\/]+[^\\/\n]+"]
    if Path.home() != Path.home().parent:
        homes.append(rf"{re.escape(str(Path.home()))}(?![\w-])")

    def hide(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: hide(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return list(map(hide, item))
        return re.sub("|".join(homes), "~", scrub(item, secrets)) if isinstance(item, str) else item

    return hide(data)
