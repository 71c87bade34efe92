"""`edge-harness plan --pipeline` and `edge-harness run --pipeline`"""

import argparse
import asyncio
import logging
from pathlib import Path

from ...config.values import format_size
from ...errors import BadInput, ExitStatus, Refused
from ...routes.resolve import resolve_named
from ...routes.table import Config
from ...tables import print_table
from ...tasks.pipeline.planning import plan_without_loading
from ...tasks.pipeline.route import PIPELINE, with_pipeline
from ...tasks.pipeline.running.trace import State
from ...tasks.pipeline.task import PipelineCase
from ...tasks.pipeline.timing import chain_timings
from ...tasks.speech.audio import Audio, audio_format
from ...tasks.task import case_on
from ..output_files import replace_file
from ..result import Result

log = logging.getLogger(__name__)


def plan(config: Config) -> Result:
    config = with_pipeline(config)
    joint = plan_without_loading(config)
    config.warn_of_unused(PIPELINE)
    for refusal in joint.refusals:
        print(refusal)
    rows = [["stage", "model", "route", "device", "type", "needs"]]
    for stage in joint.stages:
        route = stage.plan.route
        needs = " and ".join(f"{format_size(size)} of {pool}" for pool, size in stage.needs.items())
        where = route.name, route.device.kind, stage.plan.dtype or "-"
        rows.append([stage.name, route.settings.model, *where, needs or "-"])
    print()
    print_table(rows, indent=2)
    for demand in joint.demands:
        print(f"Together they need {demand}.")
    print(f"\n{PIPELINE}: {'admitted' if joint.admitted else 'refused'}")
    return ExitStatus.PASSED if joint.admitted else ExitStatus.REFUSED, joint.to_json()


def run(config: Config, arguments: argparse.Namespace) -> Result:
    config = with_pipeline(config)
    config.warn_of_unused(PIPELINE)
    if arguments.chat:
        log.warning("--chat has no effect on a pipeline. A stage chats unless it has chat = false.")
    case = case_on(resolve_named(config, PIPELINE))
    assert isinstance(case, PipelineCase)
    if not case.plan.admitted:
        raise Refused(*case.plan.refusals)
    if arguments.output and case.stages[-1].task.gives == "audio":
        audio_format(arguments.output)
    elif arguments.output and case.stages[-1].task.gives != "text":
        raise BadInput("--output saves audio or text. For another output, use --json.")
    case.sample_as_asked()
    return asyncio.run(_answer(case, arguments.prompt, arguments.output))


async def _answer(case: PipelineCase, value: str, file: Path | None) -> Result:
    with case.stages[0].named_in_errors():
        sample = case.stages[0].to_sample(value)  # A wrong input is refused before the long load.
    try:
        request = await (await (await case.model()).start(sample)).finish()
    finally:
        await case.close()
    stages = [
        {
            "name": trace.name,
            "output": trace.describe_output(),
            "busy_s": trace.seconds(State.BUSY),
            "waiting_s": trace.seconds(State.WAITING, State.HELD),
        }
        for trace in request.traces
    ]
    for stage in stages:
        print(f"{stage['name']}: {stage['output']}")
    answer, timings = request.traces[-1].output, chain_timings(request)
    document = {"answer": answer, **timings, "stages": stages, "plan": case.plan.to_json()}
    if answer is None:
        log.warning("The pipeline gave no output for this input, so there is nothing to save.")
        return ExitStatus.FAILED, document
    if isinstance(answer, Audio):
        document["answer"] = {"seconds": answer.seconds, "rate": answer.rate, "file": file}
    _save(answer, file)
    log.info("First output after %(first_output_s).2f s, and all after %(latency_s).2f s", timings)
    return ExitStatus.PASSED, document


def _save(answer: object, file: Path | None) -> None:
    if isinstance(answer, Audio):
        if file:
            answer.save(file)
        else:
            log.info("Give --output FILE.wav to save it.")
    elif file:
        try:
            replace_file(file, f"{answer}\n")
        except OSError as error:
            raise BadInput(f"Cannot write {file} ({error.strerror}). Name another file.") from None
