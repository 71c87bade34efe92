"""Send each sample through the chain, and see whether every stage gave something."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ....worker.wire.tensors import Tensors
from ...outputs import check_outputs
from ...speech.audio import Audio
from ..running.model import Pipeline
from ..running.request import PipelineRequest
from ..running.stages import Stage
from ..running.trace import ModelCall, StageTrace
from ..timing import chain_timings

_SHOWN_CHARACTERS = 400


@dataclass
class Answers:
    """The evidence of the prompts criterion for a pipeline."""

    requests: list[PipelineRequest]

    @property
    def with_output(self) -> list[PipelineRequest]:
        return [it for it in self.requests if it.traces[-1].output is not None]

    def faults(self) -> list[str]:
        found = [
            f'Stage "{stage.name}" {fault} for sample {number}.'
            for number, request in enumerate(self.requests, 1)
            for stage, trace in zip(request.stages, request.traces, strict=True)
            if (fault := _fault(stage, trace, is_first=trace is request.traces[0]))
        ]
        if not (found or self.with_output):
            return [f'Stage "{self.requests[0].traces[0].name}" heard no words in any sample.']
        return found

    def to_json(self) -> dict[str, Any]:
        requests = [
            {
                **chain_timings(request),
                "audio_before_text_ended": _audio_precedes_end_of_text(request),
                "outputs": {
                    it.name: it.describe_output()[:_SHOWN_CHARACTERS] for it in request.traces
                },
            }
            for request in self.requests
        ]
        return {"requests": requests}

    def __str__(self) -> str:
        text = f"{len(self.with_output)} of {len(self.requests)} samples gave output"
        early = [it for it in map(_audio_precedes_end_of_text, self.requests) if it is not None]
        if early:
            text += f"; for {sum(early)}, the first audio came before the text was finished"
        return text


async def answer_each(pipeline: Pipeline, samples: list[Tensors]) -> Answers:
    return Answers([await (await pipeline.start(sample)).finish() for sample in samples])


def difference(stage: Stage, call: ModelCall, expected: ModelCall) -> str | None:
    """Describe how two answers to the same input differ by more than rounding, if they do."""
    ours, theirs = stage.comparable(call), stage.comparable(expected)
    if ours.keys() != theirs.keys():
        return "only one of the two has any output"
    for name, value in ours.items():
        other = theirs[name]
        if isinstance(value, str) or isinstance(other, str):
            if value != other:
                return f"its {name} is {value!r:.80}, not {other!r:.80}"
        elif not np.array_equal(value, other):
            (check,) = check_outputs({name: value}, {name: other}, stage.least_snr_db)
            if check.ok is False:
                return f"its {check}"
    return None


def _fault(stage: Stage, trace: StageTrace, is_first: bool) -> str | None:
    for stream in filter(None, (call.stream for call in trace.calls)):
        count, usage = stream.usage.completion_tokens, stream.usage
        if usage.finish_reason == "length" and usage.count_is_exact and count < stream.max_tokens:
            return f"was cut off after {count} of {stream.max_tokens} tokens"
    output = trace.output
    if output is None:
        may_be_silent = is_first and stage.task.takes == "audio"  # As a user's recording can be.
        return "gave nothing" if trace.calls and not may_be_silent else None
    values = output.samples if isinstance(output, Audio) else output
    if isinstance(values, np.ndarray) and not np.isfinite(values).all():
        return "gave NaN or infinite values"
    return "gave only silence" if isinstance(output, Audio) and not values.any() else None


def _audio_precedes_end_of_text(request: PipelineRequest) -> bool | None:
    """Return None unless a language model's text streamed into a voice at the end of the chain."""
    for writer in request.traces[-2:-1]:
        is_streamed = request.stages[-1].takes_sentences and any(it.stream for it in writer.calls)
        if is_streamed and request.arrivals and writer.finished_s is not None:
            return request.arrivals[0][0] < writer.finished_s
    return None
