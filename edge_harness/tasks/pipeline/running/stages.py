"""One interface for the stages of every task, on top of each task's own case."""

import asyncio
import copy
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import Any

from ....errors import BadInput, HarnessError, Refused, Unverified, WorkerError
from ....routes.resolve import ResolvedRoute
from ....sessions.session import Observable
from ....sessions.text import TextEngine
from ....worker.inference.parts import array_to_text
from ....worker.wire.tensors import Tensors
from ...checks import PlacementCheck
from ...inference.case import InferenceCase
from ...inference.data import TextLines, text_sample
from ...inference.model import InferenceModel
from ...outputs.bounds import FLOAT32_DB
from ...task import Case, Task, case_on
from ...text.task import TextCase
from ...workload import Outputs
from ..file import PLACEHOLDER, StageTable
from ..route import in_stage
from .trace import ModelCall, StageTrace

Emit = Callable[[Any], Awaitable[None]]
"""A function that passes a piece of output on. It waits while the next queue is full."""

_BUILT_IN_PROMPTS = Path(__file__).with_name("prompts.txt")
_LONG_TOKENS = 4096


class Stage(ABC):
    """A stage of the pipeline. `session` exists after the first load."""

    case: Case
    session: TextEngine | InferenceModel
    least_snr_db = FLOAT32_DB

    def __init__(self, table: StageTable, case: Case) -> None:
        self.name, self.table, self.case = table.name, table, case

    @property
    def route(self) -> ResolvedRoute:
        return self.case.route

    @property
    def task(self) -> Task:
        return self.case.task

    @property
    def takes_sentences(self) -> bool:
        """Whether the stage starts on each sentence. Otherwise it waits for its whole input."""
        return self.task.takes == "text" and self.task.gives == "audio" and not self._template

    @property
    def is_usable(self) -> bool:
        return hasattr(self, "session") and self.session.is_usable

    @property
    def is_ours(self) -> bool:
        """Whether the harness starts the stage's processes, unlike those of a user's server."""
        return not self.route.spec.backend.is_external

    def observes(self, what: Observable) -> bool:
        return what in self.route.spec.backend.observes_on(self.route)

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except Refused as refused:
            raise Refused(*(in_stage(self.name, it) for it in refused.refusals)) from None
        except HarnessError as error:
            named = copy.copy(error)  # A broken link raises the same object again.
            named.args = (f'Stage "{self.name}": {error}',)
            raise named from None

    def to_sample(self, value: Any) -> Tensors:
        """Convert the stage's input, and put it into the stage's prompt if there is one."""
        if self._template and isinstance(value, str):
            value = self._template.replace(PLACEHOLDER, value)
        return self._to_sample(value)

    def samples(self, most: int, to_time: bool) -> list[Tensors]:
        """Return samples from --data or the built-in ones, for the pipeline's first stage."""
        samples = self._read_samples(most, to_time)
        if not self._template:
            return samples
        return [self.to_sample(array_to_text(sample["text"])) for sample in samples]

    async def load(self) -> None:
        self.session = await self._load()

    async def raise_if_gone(self, why: str = "its runtime has stopped.") -> None:
        """Raise WorkerError if the stage cannot work. `why` is for an end that was no surprise."""
        if not self.is_usable:
            await self.session.raise_if_lost()
            raise WorkerError(why)

    def forget_failed_load(self) -> None:
        self.case = case_on(self.route)

    @abstractmethod
    async def work(self, sample: Tensors, trace: StageTrace, emit: Emit, at_length: bool) -> None:
        """Answer the sample, and emit the answer in pieces. A cancel stops the model.

        With `at_length`, a language model ignores end-of-text and fills its context.
        """

    @abstractmethod
    def comparable(self, call: ModelCall) -> Outputs:
        """Return the parts of a finished call's answer that the same input must give again."""

    @abstractmethod
    async def check_placement(self) -> PlacementCheck: ...

    @abstractmethod
    async def kill(self) -> None:
        """End the stage's runtime as a crash would."""

    @property
    def _template(self) -> str | None:
        return self.table.keys.get("prompt")

    @abstractmethod
    async def _load(self) -> TextEngine | InferenceModel: ...

    @abstractmethod
    def _to_sample(self, value: Any) -> Tensors: ...

    @abstractmethod
    def _read_samples(self, most: int, to_time: bool) -> list[Tensors]: ...


class TextStage(Stage):
    """A language model, on a worker or a server."""

    case: TextCase
    session: TextEngine
    is_greedy = True
    """Only `run` samples. The criteria and benchmarks need the same answer each time."""

    async def work(self, sample: Tensors, trace: StageTrace, emit: Emit, at_length: bool) -> None:
        engine, settings, prompt = self.session, self.route.settings, self._prompt(sample)
        tokens = settings.max_tokens
        if at_length and engine.tokenizer.is_exact:
            used = len(await asyncio.to_thread(engine.tokenizer.encode, prompt))
            # llama-server stops just before its context is full.
            tokens = max(tokens, min(engine.max_model_len - used - 2, _LONG_TOKENS))
        stream = await engine.submit(
            prompt,
            max_tokens=tokens,
            temperature=0 if self.is_greedy else settings.temperature,
            seed=settings.seed,
            ignore_eos=at_length,
            with_ids=bool(settings.reference),  # Ids can slow a server, and only parity needs them.
        )
        trace.add_call(ModelCall(sample, stream=stream))
        async with stream:
            async for event in stream:
                if event.text:
                    await emit(event.text)
        last_token_s = max(stream.token_times, default=stream.usage.round_trip_s)
        trace.finished_s = stream.submitted_at + last_token_s - trace.started_at

    def comparable(self, call: ModelCall) -> Outputs:
        assert call.stream
        return {"text": call.stream.text}

    async def check_placement(self) -> PlacementCheck:
        """Leave out the probe, which would need memory beside the loaded stages."""
        if not (decoder := self.session.placement):
            raise Unverified("Its runtime did not show where the decoder ran.")
        return PlacementCheck({"the decoder": decoder})

    async def kill(self) -> None:
        await self.session.kill()

    def _prompt(self, sample: Tensors) -> str | list[dict[str, str]]:
        text, keys = array_to_text(sample["text"]), self.table.keys
        if not keys.get("chat", True):
            return text
        system = [{"role": "system", "content": keys["system"]}] if "system" in keys else []
        return [*system, {"role": "user", "content": text}]

    async def _load(self) -> TextEngine:
        return await self.case.engine()

    def _to_sample(self, value: Any) -> Tensors:
        return text_sample(value)

    def _read_samples(self, most: int, to_time: bool) -> list[Tensors]:
        settings = self.route.settings
        lines = TextLines(settings.data or _BUILT_IN_PROMPTS)
        _, chosen = lines.split(0, min(most, settings.max_samples or most))
        return [sample.read() for sample in lines.select(chosen)]


class InferenceStage(Stage):
    """A model that answers samples, such as a recogniser, a voice or a classifier."""

    case: InferenceCase
    session: InferenceModel

    async def work(self, sample: Tensors, trace: StageTrace, emit: Emit, at_length: bool) -> None:
        model, task = self.session, self.case.task
        trace.add_call(call := ModelCall(sample))
        async with aclosing(model.pieces(sample)) as pieces:
            async for piece in pieces:
                call.pieces.append(piece)
                trace.finished_s = trace.now_s()
                output = task.pass_on(piece, model.model)
                # Each window of a transcript comes without its surrounding spaces.
                await emit(f" {output}" if isinstance(output, str) and call.pieces[1:] else output)

    def comparable(self, call: ModelCall) -> Outputs:
        task = self.case.task
        return task.comparable(task.join(call.pieces)) if call.pieces else {}

    async def check_placement(self) -> PlacementCheck:
        return await self.case.check_placement()

    async def kill(self) -> None:
        await self.session.program.worker.crash()

    async def _load(self) -> InferenceModel:
        self.least_snr_db = self.case.least_snr_db
        return await self.case.model()

    def _to_sample(self, value: Any) -> Tensors:
        return self.case.task.to_sample(value)

    def _read_samples(self, most: int, to_time: bool) -> list[Tensors]:
        loader = self.case.loader
        calibration, scored = loader.split  # As alone, parity must not see values out of range.
        return loader.few(loader.timed if to_time else calibration or scored, most)


def stage_of(table: StageTable, route: ResolvedRoute) -> Stage:
    try:
        case = case_on(route)
    except BadInput as error:
        raise BadInput(f'Stage "{table.name}": {error}') from None
    if isinstance(case, TextCase):
        return TextStage(table, case)
    if isinstance(case, InferenceCase):
        return InferenceStage(table, case)
    raise BadInput(f'Stage "{table.name}": a {case.task.name} model cannot be a stage.')
