"""Check generated tokens against the plain runtime and against the source model."""

from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from itertools import chain
from typing import Self

from ....config.settings import Settings
from ....errors import Refused, Unverified, WorkerError
from ....models.model import Model
from ....models.tokenizer import TextCodec, Tokenizer
from ....sessions.scorer import Scorer
from ....sessions.session import Observable
from ....sessions.text import TextEngine
from ...checks import ParityCheck
from ...outputs import OutputCheck
from ..probe import ProbePart
from ..prompts import Generations
from ..situations import SHORT_REQUEST_TOKENS, Situation, SituationLog
from .agreement import OWN_FILE_BOUND, SOURCE_BOUNDS, Agreement, TokenComparison, compare
from .answers import Answer, Coverage, recover_answers
from .references import read_source, source_model
from .scoring import Scoring
from .text_path import TextPath

_SAMPLE = "The quay's 1,250 lamps 🌊 变红"
_NO_REFERENCE = "No reference: {} Give the model's source checkpoint as --reference."
_NO_CONTEXT = (
    "The server does not report its context length, so the end of its context was not checked. "
    "Give --max-model-len."
)


@dataclass
class SituationParity:
    """The comparisons of the tokens that were generated in one situation."""

    tokens: int
    path: list[TokenComparison] = field(default_factory=list)
    reference: Agreement | None = None
    own_file_on_cpu: Agreement | None = None

    @property
    def equals_the_source(self) -> bool:
        """Whether the source model chose every token too, so the plain runtime need not run."""
        seen = self.reference
        return seen is not None and seen.tokens == self.tokens and seen.top_choice == 1


@dataclass
class TextParity(ParityCheck):
    """The evidence of the parity criterion for a text model."""

    probe: dict[str, list[OutputCheck]] = field(default_factory=dict)
    """The probe's outputs, by what they were compared with."""
    path: list[TokenComparison] = field(default_factory=list)
    """Each prompt's tokens, compared with the plain runtime's."""
    reference: Agreement | None = None
    own_file_on_cpu: Agreement | None = None
    """A quantised model on an accelerator, compared with the same file on the CPU."""
    server: Coverage | None = None
    """What was compared, for a backend that may not give token ids."""
    text_path: TextPath = field(default_factory=TextPath)
    left_out: list[str] = field(default_factory=list)
    """The prompts that did not fit in the context."""
    situations: dict[Situation, SituationParity] = field(default_factory=dict)
    not_exercised: dict[Situation, str] = field(default_factory=dict)
    cut_short: list[str] = field(default_factory=list)
    """The situations' requests that got too few tokens."""
    cpu_cannot_run_it: str | None = None
    unverified: list[str] = field(default_factory=list)
    judge_versions: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of_probe(cls, parts: list[ProbePart]) -> Self:
        parity = cls()
        for part in parts:
            parity.probe.setdefault("its own file on the CPU", []).extend(part.report.outputs)
            parity.probe.setdefault("the source model", []).extend(part.against_source)
            if not part.report.admitted:
                parity.unverified.append(f"The probe's {part.name} was not seen on the device.")
        parity.unverified += [str(each) for _, each in parity.output_checks() if each.ok is None]
        return parity

    def output_checks(self) -> list[tuple[str, OutputCheck]]:
        return [(against, each) for against, checks in self.probe.items() for each in checks]

    def divergences(self) -> list[str]:
        paths = chain(self.path, *(each.path for each in self.situations.values()))
        return [str(each) for each in paths if each.first_divergence is not None]

    def text_faults(self) -> list[str]:
        return self.text_path.faults

    def breaches(self) -> list[str]:
        groups: dict[str, TextParity | SituationParity] = {"": self}
        groups |= {f" in {name}": seen for name, seen in self.situations.items()}
        return [
            f"Out of bounds against {agreement.judge}{where}: {'; '.join(breaches)}."
            for where, seen in groups.items()
            for agreement in (seen.reference, seen.own_file_on_cpu)
            if agreement and (breaches := agreement.breaches())
        ] + [f"Too few tokens: {each}." for each in self.cut_short]

    def __str__(self) -> str:
        lines = [
            f"the probe against {against}: {', '.join(map(str, checks))}"
            for against, checks in self.probe.items()
            if checks
        ]
        equal = sum(each.first_divergence is None for each in self.path)
        tokens = [f"{equal} of {len(self.path)} match the plain runtime"] if self.path else []
        if self.reference:
            tokens.append(f"{self.reference.top_choice:.1%} top-1 agreement with the source model")
        lines += ["; ".join(tokens), str((self.reference and self.server) or "")]
        if scored := [each.reference.tokens for each in self.situations.values() if each.reference]:
            lines.append(f"{sum(scored)} more tokens compared, in {len(scored)} situations")
        lines += [f"{name} was not exercised: {why}" for name, why in self.not_exercised.items()]
        if self.left_out:
            lines.append(f"too long for --max-model-len, and left out: {', '.join(self.left_out)}")
        return "\n".join(filter(None, lines))


async def compare_tokens(
    parity: TextParity, engine: TextEngine, generations: Generations, log: SituationLog
) -> None:
    """Add the comparisons of the generated tokens to `parity`. The engine is already closed."""
    parity.left_out, parity.not_exercised = list(generations.too_long), log.not_exercised
    if not any(each.usage.completion_tokens for each in generations.done):
        parity.unverified.append("No tokens arrived. Lower --max-tokens or raise --max-model-len.")
        return
    if engine.context_limit is None:
        parity.unverified.append(_NO_CONTEXT)
    for situation, requests in log.done.items():
        tokens = sum(each.usage.completion_tokens for each in requests)
        parity.situations[situation] = SituationParity(tokens)
    if engine.observes(Observable.TOKEN_IDS):  # A server may disregard ignore_eos.
        parity.cut_short = log.cut_short
    try:
        await _compare_with_source(parity, engine, generations, log)
    except (Refused, Unverified) as error:
        parity.unverified.append(_NO_REFERENCE.format(error))
    try:
        if engine.observes(Observable.PLAIN_RUNTIME):
            await _compare_with_plain_runtime(parity, engine, generations, log)
            await _compare_with_own_file(parity, engine, generations, log)
    except Refused as refused:
        parity.unverified.append(str(refused))


async def _compare_with_plain_runtime(
    parity: TextParity, engine: TextEngine, generations: Generations, log: SituationLog
) -> None:
    backend = engine.route.spec.backend
    async with backend.open_plain(engine.plan, on_cpu=False) as plain:
        for each in generations.done:
            expected = await plain.generate(each.prompt_ids, generations.asked_tokens)
            parity.path.append(compare(each.name, each.token_ids or [], expected))
        # Batching changes rounding, so only the bounds apply to such a backend's other requests.
        for situation, requests in () if backend.batches_requests else log.done.items():
            seen = parity.situations[situation]
            for each in () if seen.equals_the_source else requests:
                if ids := each.token_ids:
                    expected = await plain.generate(each.prompt_ids, len(ids))
                    seen.path.append(compare(each.name, ids, expected))


async def _compare_with_own_file(
    parity: TextParity, engine: TextEngine, generations: Generations, log: SituationLog
) -> None:
    """Score a quantised model on the CPU, because its loose bound could hide a faulty device."""
    plan, backend, tokenizer = engine.plan, engine.route.spec.backend, engine.tokenizer
    if not str(plan.dtype).startswith("int") or plan.route.uses_cpu_provider:
        return
    try:
        async with backend.open_plain(plan, on_cpu=True) as cpu:
            scoring = Scoring(cpu, tokenizer, engine.bars_end_of_text)
            answers, _ = await recover_answers(engine, tokenizer, generations.done)
            parity.own_file_on_cpu = await scoring.agreement(answers, OWN_FILE_BOUND)
            bound = OWN_FILE_BOUND.for_short_requests()
            others, _ = await _answers_in(log, engine, tokenizer)
            for situation, answers in others.items():
                seen = parity.situations[situation]
                seen.own_file_on_cpu = await scoring.agreement(answers, bound)
    except WorkerError as error:
        if not backend.may_need_its_device(plan):
            raise
        parity.cpu_cannot_run_it = str(error)


async def _compare_with_source(
    parity: TextParity, engine: TextEngine, generations: Generations, log: SituationLog
) -> None:
    settings = engine.route.settings
    source = read_source(settings.reference, engine.plan.model)
    if (bound := SOURCE_BOUNDS.get(str(engine.precision))) is None:
        parity.unverified.append(
            f"The model's precision ({engine.precision or 'unknown'}) has no parity bound. "
            f"State the precision with --dtype: {', '.join(SOURCE_BOUNDS)}."
        )
        return
    tokenizer = _shared_tokenizer(engine, source)
    answers, coverage = await recover_answers(engine, tokenizer, generations.done)
    others, omissions = await _answers_in(log, engine, tokenizer)
    try:
        async with AsyncExitStack() as stack:
            if answers:
                scorer = await _load_source(stack, parity, source, settings, answers, others)
                parity.judge_versions = scorer.worker.versions
                scoring = Scoring(scorer, tokenizer, engine.bars_end_of_text)
                for last in others.get(Situation.END_OF_CONTEXT, [])[:1]:
                    await scoring.share_pass(answers, last)
                parity.reference = await scoring.agreement(answers, bound)
                for situation, each in others.items():
                    agreement = await scoring.agreement(each, bound.for_short_requests())
                    parity.situations[situation].reference = agreement
    except WorkerError as error:  # The reference failed, not the backend under test.
        raise Unverified(str(error)) from None
    coverage.judged_tokens = parity.reference.tokens if parity.reference else 0
    parity.unverified += coverage.unverified_reasons() + omissions
    if unscored := [name for name, seen in parity.situations.items() if not seen.reference]:
        parity.unverified.append(f"No token was scored for {', '.join(unscored)}.")
    parity.server = None if engine.observes(Observable.TOKEN_IDS) else coverage


async def _load_source(
    stack: AsyncExitStack,
    parity: TextParity,
    source: Model,
    settings: Settings,
    answers: list[Answer],
    others: dict[Situation, list[Answer]],
) -> Scorer:
    """Load the source model. Drop the longest situations from `others` until it fits in memory."""
    while True:
        everything = [*answers, *chain.from_iterable(others.values())]
        longest, most_scored = _longest(everything), max(len(each.tokens) for each in everything)
        most_scored += SHORT_REQUEST_TOKENS  # The same pass also scores the end of the context.
        try:
            return await stack.enter_async_context(
                source_model(source, settings, longest, most_scored)
            )
        except Refused as refused:
            if longest == _longest(answers):
                raise
            del others[max(others, key=lambda situation: _longest(others[situation]))]
            parity.unverified.append(
                f"The reference cannot score {longest} tokens. Lower --max-model-len. {refused}"
            )


def _longest(answers: list[Answer]) -> int:
    return max((len(each.prompt) + len(each.tokens) for each in answers), default=0)


async def _answers_in(
    log: SituationLog, engine: TextEngine, tokenizer: TextCodec
) -> tuple[dict[Situation, list[Answer]], list[str]]:
    """Return each situation's answers, and a description of each request that gave none."""
    answers, omissions = {}, []
    for situation, requests in log.done.items():
        answers[situation], coverage = await recover_answers(engine, tokenizer, requests)
        omissions += coverage.omissions()
    return answers, omissions


def _shared_tokenizer(engine: TextEngine, source: Model) -> TextCodec:
    """Return a local tokenizer whose ids mean the same to the engine and to the reference."""
    if engine.observes(Observable.TOKEN_IDS):
        return engine.tokenizer
    served, local = engine.tokenizer, Tokenizer(source.files)
    if not served.is_exact or served.encode(_SAMPLE) != local.encode(_SAMPLE):
        raise Unverified(f"{source.files.name} and {served.origin} have different tokenizers.")
    return local
