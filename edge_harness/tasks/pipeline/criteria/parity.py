"""Compare each stage with its reference, on the input that the stage got in the chain."""

import math
from dataclasses import dataclass, field, replace

from ....errors import Unverified
from ...checks import ParityCheck, ParityMetric
from ...outputs import OutputCheck
from ...text.prompts import Generation
from ..running.request import PipelineRequest
from ..running.stages import InferenceStage, Stage, TextStage
from ..running.trace import ModelCall
from .answers import difference

_MOST_SAMPLES = 6


@dataclass
class PipelineParity(ParityCheck):
    stages: dict[str, ParityCheck] = field(default_factory=dict)
    changed_by_the_chain: list[str] = field(default_factory=list)
    """Each stage whose answer in the chain is not its answer alone."""
    unverified: list[str] = field(default_factory=list)

    def output_checks(self) -> list[tuple[str, OutputCheck]]:
        return [
            (f'{against}, in stage "{name}"', check)
            for name, seen in self.stages.items()
            for against, check in seen.output_checks()
        ]

    def divergences(self) -> list[str]:
        found = ((name, seen.divergences()) for name, seen in self.stages.items())
        return [f'stage "{name}", {each}' for name, all_of in found for each in all_of]

    def text_faults(self) -> list[str]:
        return [_named(name, it) for name, seen in self.stages.items() for it in seen.text_faults()]

    def breaches(self) -> list[str]:
        own = [_named(name, it) for name, seen in self.stages.items() for it in seen.breaches()]
        return own + self.changed_by_the_chain

    def metrics(self) -> list[ParityMetric]:
        return [
            replace(metric, name=f"{name}.{metric.name}")
            for name, seen in self.stages.items()
            for metric in seen.metrics()
        ]

    def __str__(self) -> str:
        lines = ((name, str(seen).splitlines()) for name, seen in self.stages.items())
        return "\n".join(f"{name}: {line}" for name, own in lines for line in own)


def _calls_of(stage: Stage, requests: list[PipelineRequest]) -> list[ModelCall]:
    return [call for it in requests for call in it.traces[it.stages.index(stage)].calls]


def calls_to_compare(stage: InferenceStage, requests: list[PipelineRequest]) -> list[ModelCall]:
    """Return a few of the calls that have an answer: the largest input, and others of any size."""
    calls = [call for call in _calls_of(stage, requests) if call.pieces]
    calls.sort(key=lambda call: -sum(array.size for array in call.sample.values()))
    return calls[:: math.ceil(len(calls) / _MOST_SAMPLES) or 1]


async def check_stage(
    parity: PipelineParity,
    stage: Stage,
    answered: list[PipelineRequest],
    others: list[PipelineRequest],
) -> None:
    """Add a stage's comparison. `others` came after a pause or a cancel."""
    seen: ParityCheck
    try:
        if isinstance(stage, TextStage):
            seen = await stage.case.check_answers(_generations(stage, answered + others))
        else:
            assert isinstance(stage, InferenceStage)
            seen = await _check_inference(parity, stage, calls_to_compare(stage, answered))
    except Unverified as error:
        parity.unverified.append(_named(stage.name, str(error)))
        return
    parity.stages[stage.name] = seen
    parity.unverified += [_named(stage.name, it) for it in seen.unverified]


async def _check_inference(
    parity: PipelineParity, stage: InferenceStage, calls: list[ModelCall]
) -> ParityCheck:
    if not calls:
        raise Unverified("It gave no answer to compare.")
    alone = await stage.case.answer_for_parity([call.sample for call in calls])
    for call, answer in zip(calls, alone, strict=True):
        if found := difference(stage, call, ModelCall(call.sample, [answer])):
            fault = f"It answers the same input differently in the chain and alone: {found}."
            parity.changed_by_the_chain.append(_named(stage.name, fault))
            break
    return await stage.case.check_parity()


def _generations(stage: TextStage, requests: list[PipelineRequest]) -> list[Generation]:
    """Return each different answer once."""
    found: dict[object, Generation] = {}
    was_paused = stage.route.spec.backend.pauses_streams
    for stream in (call.stream for call in _calls_of(stage, requests)):
        # A cancelled answer matters only after a pause, and a server gives no counts for it.
        if stream and stream.events and (was_paused or not stream.epoch):
            seen = stream.prompt_ids, stream.token_ids, stream.text
            name = f"answer {len(found) + 1}"
            found.setdefault(repr(seen), Generation(name, *seen, stream.usage, may_repeat=False))
    if not found:
        raise Unverified("It gave no answer to compare.")
    return list(found.values())


def _named(stage: str, text: str) -> str:
    return f'Stage "{stage}": {text}'
