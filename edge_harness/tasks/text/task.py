"""Text generation with a decoder-only language model."""

import os
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import MappingProxyType

import numpy as np

from ...errors import BadInput, HarnessError, Refused, Unverified
from ...models.decoder import ExportedDecoder
from ...models.generative import NOT_A_TEXT_MODEL
from ...models.model import Model, read_model
from ...planning.plan import Plan
from ...planning.planner import make_plan, text_refusal
from ...routes.resolve import ResolvedRoute
from ...sessions.session import Observable
from ...sessions.text import TextEngine, load_engine
from ...worker.wire.tensors import Tensors
from ..checks import PlacementCheck
from ..task import Case, Task
from ..workload import AbWorkload
from .chats import ChatReplies, send_chats
from .exercises import exercise, kill_during_a_request, run_after_restart
from .hint import decoder_commands, probe_commands
from .memory import MemoryCheck, fill_and_close, fill_server
from .parity.check import compare_tokens
from .parity.evidence import TextParity
from .parity.quantisation.fixed_text import Predictions, predict_fixed_text
from .parity.text_path import TextPath, check_text_path
from .probe import ProbePart, run_probe
from .prompts import Generation, Generations, generate_all
from .situations import SituationLog
from .workload import TextWorkload, request_sizes

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SEQUENCES = 2  # Cancellation needs a second request beside the one that it cancels.


class TextGeneration(Task):
    name = "text-generation"
    ignored_settings = frozenset({"data", "max_samples", "min_accuracy", "recogniser"})
    criteria = MappingProxyType(
        {
            "startup": Observable.LOADING,
            **dict.fromkeys(("prompts", "cancellation", "parity")),
            "placement": Observable.PLACEMENT,
            "memory": Observable.MEMORY,
        }
    )
    benchmarks = ("sweep", "graph", "soak", "capacity")
    metrics = MappingProxyType({"parity": ("kl_source", "top1_source", "kl_dequantised")})
    takes = gives = "text"
    priority = 1000

    def recognises(self, route: ResolvedRoute) -> bool:
        """Accept any model that no other task accepts. The planner reports unreadable models."""
        return True

    def case(self, route: ResolvedRoute) -> Case:
        return TextCase(self, route)


class TextCase(Case):
    """A text model on one route. The tests share its plan, engine and generated tokens."""

    _engine: TextEngine | None = None
    _generations: Generations | None = None
    _chats: ChatReplies | None = None
    _probe: list[ProbePart] | None = None
    _why_no_probe: str | None = None
    _memory: MemoryCheck | None = None
    _load_failed = _generation_failed = False

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.route, _SEQUENCES)

    @cached_property
    def situations(self) -> SituationLog:
        return SituationLog()

    @cached_property
    def _described_model(self) -> Model | None:
        """The model whose config gives the limits. An export's config has fewer of them."""
        try:
            reference = self.route.settings.reference
            return read_model(reference) if reference else self.plan.model
        except Refused:
            return self.plan.model

    @property
    def dtype(self) -> str | None:
        if (asked := self.route.settings.dtype) != "auto":
            return asked
        if self.route.spec.backend.is_external:
            return self.route.spec.dtypes[0]
        return self.plan.dtype if "plan" in vars(self) else None

    @property
    def runs_text(self) -> bool:
        """Whether the route can generate text. If not, it runs only the probe."""
        return text_refusal(self.route) is None

    def check_settings(self) -> None:
        for refusal in self.plan.refusals:  # Planning also checks the model's options.
            if refusal.code == NOT_A_TEXT_MODEL:
                raise BadInput(f"{refusal.message} {refusal.remedy}")
        reference = self.route.settings.reference
        try:  # A hub model that cannot be downloaded makes parity unverified instead.
            if reference and (os.path.lexists(reference) or not _HUB_ID.fullmatch(reference)):
                read_model(reference)
        except Refused as refused:
            raise BadInput(f"--reference: {refused.refusals[0].message}") from None

    def plan_without(self, device_kind: str) -> Plan:
        settings = replace(self.route.settings, mask=(*self.route.settings.mask, device_kind))
        return make_plan(replace(self.route, settings=settings), _SEQUENCES)

    async def load(self) -> TextEngine:
        return await self.engine()

    async def model(self) -> TextEngine:
        return await self.engine()

    async def engine(self) -> TextEngine:
        """Return the loaded model. Load it again if a test closed it or lost its worker."""
        if self._engine and self._engine.is_usable:
            return self._engine
        await self.unload()
        if obstacle := text_refusal(self.route):
            raise Unverified(f"{obstacle.message} {obstacle.remedy}")
        if self._load_failed:
            raise Unverified("The model did not load, as an earlier test reported.")
        try:
            engine = self._engine = await load_engine(self.plan)
        except HarnessError:
            self._load_failed = True
            raise
        self.loaded_dtype, self.versions = self.plan.dtype, engine.versions
        if engine.loaded_model and self.plan.dtype:
            self.weight_bytes = engine.loaded_model.weights.bytes_as(self.plan.dtype)
        if engine.placement:
            self._record_device([engine.placement])
        else:
            claim = f", which reports {engine.claimed_memory}" if engine.claimed_memory else ""
            self.observed_device = self.route.device.name and self.route.device.name + claim
        return engine

    async def generations(self) -> Generations:
        """Return the tokens of the twelve prompts, which are generated once."""
        if self._generation_failed:
            raise Unverified("The prompts did not finish, as an earlier test reported.")
        if self._generations is None:
            engine = await self.engine()
            models = filter(None, (self.plan.model, self._described_model))
            limit = min((model.architecture.context_limit for model in models), default=None)
            try:
                self._generations = await generate_all(
                    engine, self.route.settings.max_tokens, limit
                )
            except HarnessError:
                self._generation_failed = True
                raise
        return self._generations

    async def chats(self) -> ChatReplies:
        """Return the replies of a server's chat endpoint, which are requested once."""
        if not self.route.spec.backend.is_server:
            return ChatReplies()
        self._chats = self._chats or await send_chats(await self.engine(), await self.generations())
        return self._chats

    async def probe(self) -> list[ProbePart]:
        """Run the probe once. The probe is optional on a route that runs the decoder."""
        if self._probe is None:
            try:
                self._probe = await run_probe(self.route, self.runs_text)
            except Unverified as error:
                if not self.runs_text:
                    raise
                self._probe, self._why_no_probe = [], str(error)
            if obstacle := text_refusal(self.route):
                if not self._probe:
                    self._probe = None
                    raise Unverified(f"{obstacle.message} {obstacle.remedy}")
                self._record_device([part.report.placement for part in self._probe])
                self.versions = self._probe[0].report.versions
        return self._probe

    async def check_parity(self) -> TextParity:
        self._require_a_source()
        is_server = self.route.spec.backend.is_server
        generations = await self.generations() if self.runs_text else None
        text_path, predictions = TextPath(), Predictions()
        if generations and self._engine:
            chats = await self.chats()
            # This precedes the restart, so that it cannot add to the measured peak memory.
            predictions = await predict_fixed_text(await self.engine())
            await self._exercise()
            engine = await self.engine() if is_server else self._engine
            others = self.situations.uncancelled()
            text_path, replies = await check_text_path(engine, generations.done, others, chats)
            generations = replace(generations, done=[*generations.done, *replies])
        if not is_server:  # A server must still tokenize, and repeat answers that had no ids.
            await self.unload()  # Free the memory for the references, which load one at a time.
        parity = TextParity.of_probe(await self.probe())
        parity.text_path = text_path
        parity.unverified += text_path.unverified
        if generations and self._engine:
            await compare_tokens(parity, self._engine, generations, self.situations, predictions)
        return parity

    async def check_answers(self, done: list[Generation]) -> TextParity:
        """Check the parity of a few answers that were already given, as in a pipeline."""
        self._require_a_source()
        engine, parity = await self.engine(), TextParity()
        predictions = await predict_fixed_text(engine)
        whole = [each for each in done if each.usage.finish_reason != "cancelled"]
        parity.text_path, _ = await check_text_path(engine, whole, [], None)
        parity.unverified += parity.text_path.unverified
        if not self.route.spec.backend.is_server:
            await self.unload()
        generations = Generations(self.route.settings.max_tokens, done, {}, are_few=True)
        await compare_tokens(parity, engine, generations, SituationLog(), predictions)
        return parity

    def _require_a_source(self) -> None:
        if self.plan.admitted and not (self.plan.model or self.route.settings.reference):
            raise Unverified(
                "The harness cannot see which checkpoint a server runs. Give it as --reference, "
                "and the precision that it is served in as --dtype."
            )

    async def diagnose_commands(self) -> list[str]:
        commands = list(probe_commands(self.route, self._probe or []))
        model = self._engine and self._engine.loaded_model
        if model and isinstance(model.weights, ExportedDecoder) and self._generations:
            prompts = [it.prompt_ids for it in self._generations.done]
            commands += decoder_commands(self.route, model.weights, prompts)
        return commands

    async def check_memory(self) -> MemoryCheck:
        """Fill the context and measure the peak, once. Parity compares the tokens of that fill."""
        if self._memory is None and self.route.spec.backend.is_external:
            self._memory = await fill_server(await self.engine(), self.situations)
        if self._memory is None:
            # The fill continues the longest answer, so the reference scores both in one pass.
            done = self._generations.done if self._generations else []
            start = max((it.prompt_ids + (it.token_ids or []) for it in done), key=len, default=[])
            self._memory = await fill_and_close(await self.engine(), self.situations, start)
            await self.raise_if_lost()
        return self._memory

    async def _exercise(self) -> None:
        """Generate tokens in every situation that applies to the backend."""
        engine = await self.engine()
        if self._described_model and engine.tokenizer.is_exact:
            await exercise(engine, self.situations, self._described_model)
        if engine.observes(Observable.LOADING):
            await kill_during_a_request(engine)
            await run_after_restart(await self.engine(), self.situations)
        if engine.observes(Observable.MEMORY):
            await self.check_memory()

    async def check_placement(self) -> PlacementCheck:
        reports = {part.name: part.report for part in await self.probe()}
        seen = PlacementCheck(evidence={"probe": reports}, note=self._why_no_probe)
        for name, report in reports.items():
            if report.placement:
                seen.parts[f"the probe's {name}"] = report.placement
            else:
                seen.not_run[f"the probe's {name}"] = report.refusal_text
        engine = (self._engine or await self.engine()) if self.runs_text else None
        if engine and (decoder := engine.placement):
            seen.parts["the decoder"] = decoder
            seen.evidence |= vars(decoder)
            seen.note = seen.note or engine.advice
        return seen

    async def graph_to_time(self) -> tuple[Path, Tensors] | None:
        """Return the probe's MLP, with the inputs that it was quantised for."""
        if not (parts := await self.probe()):
            return None
        path = Path(parts[0].report.graph.path)
        with np.load(path.with_name(f"{parts[0].name}-inputs.npz")) as inputs:
            return path, dict(inputs)

    def workloads(self) -> list[AbWorkload]:
        sizes, settings = request_sizes(self.route), self.route.settings
        length = settings.max_model_len or max(each.context_needed for each in sizes)
        sized = replace(self.route, settings=replace(settings, max_model_len=length))
        self.plan = make_plan(sized, max(settings.concurrency))
        if not self.plan.admitted:
            raise Refused(*self.plan.refusals)
        return [TextWorkload(each, self.engine) for each in sizes]

    async def close(self) -> None:
        if self._engine:
            await self._engine.close()

    async def raise_if_lost(self) -> None:
        if self._engine:
            await self._engine.raise_if_lost()

    async def unload(self) -> None:
        await self.close()
        await self.raise_if_lost()
