"""Check generated tokens against the plain runtime and against the source model."""

from dataclasses import dataclass, field
from typing import Self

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
from .agreement import OWN_FILE_BOUND, SOURCE_BOUNDS, Agreement, Bound, TokenComparison, compare
from .answers import Answer, Coverage, comparable_positions, recover_answers
from .references import read_source, source_model
from .text_path import TextPath

_SAMPLE = "The quay's 1,250 lamps 🌊 变红"
_NO_REFERENCE = "No reference: {} Give the model's source checkpoint as --reference."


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
        return [str(each) for each in self.path if each.first_divergence is not None]

    def text_faults(self) -> list[str]:
        return self.text_path.faults

    def breaches(self) -> list[str]:
        return [
            f"Out of bounds against {agreement.judge}: {'; '.join(breaches)}."
            for agreement in (self.reference, self.own_file_on_cpu)
            if agreement and (breaches := agreement.breaches())
        ]

    def __str__(self) -> str:
        lines = [
            f"the probe against {against}: {', '.join(map(str, checks))}"
            for against, checks in self.probe.items()
            if checks
        ]
        equal = len(self.path) - len(self.divergences())
        tokens = [f"{equal} of {len(self.path)} match the plain runtime"] if self.path else []
        if self.reference:
            tokens.append(f"{self.reference.top_choice:.1%} top-1 agreement with the source model")
        lines += ["; ".join(tokens), str((self.reference and self.server) or "")]
        if self.left_out:
            lines.append(f"too long for --max-model-len, and left out: {', '.join(self.left_out)}")
        return "\n".join(filter(None, lines))


async def compare_tokens(parity: TextParity, engine: TextEngine, generations: Generations) -> None:
    """Add the comparisons of the generated tokens to `parity`. The engine is already closed."""
    parity.left_out = list(generations.too_long)
    if not any(each.usage.completion_tokens for each in generations.done):
        parity.unverified.append("No tokens arrived. Lower --max-tokens or raise --max-model-len.")
        return
    try:
        if engine.observes(Observable.LOADING):
            await _compare_with_plain_runtime(parity, engine, generations)
    except Refused as refused:
        parity.unverified.append(str(refused))
    try:
        await _compare_with_source(parity, engine, generations)
    except (Refused, Unverified) as error:
        parity.unverified.append(_NO_REFERENCE.format(error))


async def _compare_with_plain_runtime(
    parity: TextParity, engine: TextEngine, generations: Generations
) -> None:
    plan, backend = engine.plan, engine.route.spec.backend
    async with backend.open_plain(plan, on_cpu=False) as plain:
        for each in generations.done:
            expected = await plain.generate(each.prompt_ids, generations.asked_tokens)
            parity.path.append(compare(each.name, each.token_ids or [], expected))
    # A quantised model's bound against its source is loose, and could hide a fault in the device.
    if str(plan.dtype).startswith("int") and not plan.route.uses_cpu_provider:
        answers, _ = await recover_answers(engine, engine.tokenizer, generations.done)
        try:
            async with backend.open_plain(plan, on_cpu=True) as cpu:
                parity.own_file_on_cpu = await _score(cpu, engine, answers, OWN_FILE_BOUND)
        except WorkerError as error:
            if not backend.may_need_its_device(plan):
                raise
            parity.cpu_cannot_run_it = str(error)


async def _compare_with_source(
    parity: TextParity, engine: TextEngine, generations: Generations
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
    if answers:
        longest = max(len(each.prompt) + len(each.tokens) for each in answers)
        most_scored = max(len(each.tokens) for each in answers)
        try:
            async with source_model(source, settings, longest, most_scored) as scorer:
                parity.judge_versions = scorer.worker.versions
                parity.reference = await _score(scorer, engine, answers, bound, tokenizer)
        except WorkerError as error:  # The reference failed, not the backend under test.
            raise Unverified(str(error)) from None
    coverage.judged_tokens = parity.reference.tokens if parity.reference else 0
    parity.unverified += coverage.unverified_reasons()
    parity.server = None if engine.observes(Observable.TOKEN_IDS) else coverage


def _shared_tokenizer(engine: TextEngine, source: Model) -> TextCodec:
    """Return a local tokenizer whose ids mean the same to the engine and to the reference."""
    if engine.observes(Observable.TOKEN_IDS):
        return engine.tokenizer
    served, local = engine.tokenizer, Tokenizer(source.files)
    if not served.is_exact or served.encode(_SAMPLE) != local.encode(_SAMPLE):
        raise Unverified(f"{source.files.name} and {served.origin} have different tokenizers.")
    return local


async def _score(
    scorer: Scorer,
    engine: TextEngine,
    answers: list[Answer],
    bound: Bound,
    tokenizer: TextCodec | None = None,
) -> Agreement | None:
    gaps, prompts = [], []
    for each in answers:
        scores = await scorer.score(each.prompt, each.tokens)
        codec = tokenizer or engine.tokenizer
        if kept := comparable_positions(each, scores, codec, engine.bars_end_of_text):
            gaps.append([scores.gaps[at] for at in kept])
            actual, expected = ([ids[at] for at in kept] for ids in (each.tokens, scores.choices))
            prompts.append(compare(each.name, actual, expected))
    return Agreement.of(scorer.name, gaps, prompts, bound) if gaps else None
