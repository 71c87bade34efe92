"""`edge-harness run`"""

import argparse
import asyncio
import logging
from pathlib import Path

from ...errors import BadInput, ExitStatus, Refused
from ...models.tokenizer import Prompt
from ...models.voices import TEXT_TO_SPEECH
from ...planning.plan import Plan
from ...planning.planner import choose_plan
from ...routes.table import Config
from ...sessions.text import load_engine
from ...tasks.planning import plan_by_task
from ...tasks.speech.audio import Audio
from ...tasks.task import case_on
from ..progress import showing_progress
from ..result import Result
from . import pipeline

log = logging.getLogger(__name__)


@showing_progress()
def run(config: Config, arguments: argparse.Namespace) -> Result:
    if config.has_pipeline:
        return pipeline.run(config, arguments)
    plan = choose_plan(config, by_task=plan_by_task)
    config.warn_of_unused(plan.route.name)
    if plan.admitted and plan.skipped:
        log.info("%s", plan.describe_skipped())
    if arguments.output and plan.task != TEXT_TO_SPEECH:
        raise BadInput("--output saves a voice's audio. For another model, use --json.")
    if plan.task:
        return asyncio.run(_answer(plan, arguments.prompt, arguments.output))
    chat = [{"role": "user", "content": arguments.prompt}]
    return asyncio.run(_generate(plan, chat if arguments.chat else arguments.prompt))


async def _answer(plan: Plan, value: str, output: Path | None) -> Result:
    """Run a model of another task than text generation."""
    if not plan.admitted:
        raise Refused(*plan.refusals)
    case = case_on(plan.route)
    try:
        answer = await (await case.model())(value)
    finally:
        await case.close()
    print(answer)
    if isinstance(answer, Audio):
        if output:
            answer.save(output)
        else:
            log.info("Give --output FILE.wav to save it.")
        answer = {"seconds": answer.seconds, "rate": answer.rate, "file": output}
    log.info("%s: ran on %s", plan.route.name, case.observed_device or "an unknown device")
    return ExitStatus.PASSED, {"answer": answer, "plan": plan.to_json()}


async def _generate(plan: Plan, prompt: Prompt) -> Result:
    settings = plan.route.settings
    async with await load_engine(plan) as engine:
        stream = await engine.submit(
            prompt, temperature=settings.temperature, seed=settings.seed, with_ids=True
        )
        async for event in stream:
            print(event.text, end="", flush=True)
        print(flush=True)
    usage, placement = stream.usage, engine.placement
    speed = f" at {usage.decode_tok_s:.1f} tok/s" if usage.decode_tok_s else ""
    where = placement or plan.route.device.name
    log.info("%s: %d tokens%s; %s", plan.route.name, usage.completion_tokens, speed, where)
    if usage.why_untimed:
        log.warning("%s", usage.why_untimed)
    return ExitStatus.PASSED, {
        "text": stream.text,
        "token_ids": stream.token_ids,
        "plan": plan.to_json(),
        "placement": placement,
        "usage": usage,
    }
