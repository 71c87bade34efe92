"""Check generated tokens against the plain runtime and against the source model."""

from contextlib import AsyncExitStack
from itertools import chain

from ....config.settings import Settings
from ....errors import Refused, Unverified, WorkerError
from ....models.model import Model
from ....models.tokenizer import TextCodec, Tokenizer
from ....sessions.session import Observable
from ....sessions.text import TextEngine
from ..prompts import Generations
from ..situations import SHORT_REQUEST_TOKENS, Situation, SituationLog
from .agreement import OWN_FILE_BOUND, SOURCE_BOUNDS, Bound, compare, source_bound
from .answers import Answer, recover_answers
from .evidence import SituationParity, TextParity
from .quantisation.fixed_text import Predictions
from .quantisation.quality import measure_quality
from .references import SourceScorer, read_source, source_model
from .scoring import Scoring

_SAMPLE = "The quay's 1,250 lamps 🌊 变红"
_NO_REFERENCE = "No reference: {} Give the model's source checkpoint as --reference."
_NO_CONTEXT = (
    "The server does not report its context length, so the end of its context was not checked. "
    "Give --max-model-len."
)


async def compare_tokens(
    parity: TextParity,
    engine: TextEngine,
    generations: Generations,
    log: SituationLog,
    predictions: Predictions,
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
        await _compare_with_source(parity, engine, generations, log, predictions)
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
            count = len(each.token_ids or []) if generations.are_few else generations.asked_tokens
            expected = await plain.generate(each.prompt_ids, count)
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
            bound = OWN_FILE_BOUND.for_short_requests()
            whole = bound if generations.are_few else OWN_FILE_BOUND
            parity.own_file_on_cpu = await scoring.agreement(answers, whole)
            others, _ = await _answers_in(log, engine, tokenizer)
            for situation, answers in others.items():
                seen = parity.situations[situation]
                seen.own_file_on_cpu = await scoring.agreement(answers, bound)
    except WorkerError as error:
        if not backend.may_need_its_device(plan):
            raise
        parity.cpu_cannot_run_it = str(error)


async def _compare_with_source(
    parity: TextParity,
    engine: TextEngine,
    generations: Generations,
    log: SituationLog,
    predictions: Predictions,
) -> None:
    settings = engine.route.settings
    source = read_source(settings.reference, engine.plan.model)
    if (bound := source_bound(engine.precision)) is None:
        parity.unverified.append(
            f"The model's precision ({engine.precision or 'unknown'}) has no parity bound. "
            f"State the precision with --dtype: {', '.join(SOURCE_BOUNDS)}."
        )
        if not predictions.rows:
            return
    tokenizer = _shared_tokenizer(engine, source)
    answers, coverage = await recover_answers(engine, tokenizer, generations.done if bound else [])
    others, omissions = await _answers_in(log if bound else SituationLog(), engine, tokenizer)
    try:
        async with AsyncExitStack() as stack:
            if answers or predictions.rows:
                scorer = await _load_source(
                    stack, parity, source, settings, answers, others, predictions
                )
                parity.judge_versions = scorer.worker.versions
                if bound and answers:
                    scoring = Scoring(scorer, tokenizer, engine.bars_end_of_text)
                    bound = bound.for_short_requests() if generations.are_few else bound
                    await _score_answers(parity, scoring, bound, answers, others)
                parity.quantisation = await measure_quality(engine, predictions, source, scorer)
                parity.unverified += filter(None, [parity.quantisation.unverified])
    except WorkerError as error:  # The reference failed, not the backend under test.
        parity.unverified.append(f"The reference did not finish. {error}")
        return
    if not bound:
        return
    coverage.judged_tokens = parity.reference.tokens if parity.reference else 0
    parity.unverified += coverage.unverified_reasons() + omissions
    if unscored := [name for name, seen in parity.situations.items() if not seen.reference]:
        parity.unverified.append(f"No token was scored for {', '.join(unscored)}.")
    parity.server = None if engine.observes(Observable.TOKEN_IDS) else coverage


async def _score_answers(
    parity: TextParity,
    scoring: Scoring,
    bound: Bound,
    answers: list[Answer],
    others: dict[Situation, list[Answer]],
) -> None:
    for last in others.get(Situation.END_OF_CONTEXT, [])[:1]:
        await scoring.share_pass(answers, last)
    parity.reference = await scoring.agreement(answers, bound)
    for situation, each in others.items():
        agreement = await scoring.agreement(each, bound.for_short_requests())
        parity.situations[situation].reference = agreement


async def _load_source(
    stack: AsyncExitStack,
    parity: TextParity,
    source: Model,
    settings: Settings,
    answers: list[Answer],
    others: dict[Situation, list[Answer]],
    predictions: Predictions,
) -> SourceScorer:
    """Load the source model. Drop the longest situations from `others` until it fits in memory."""
    shortest = max(_longest(answers), len(predictions.tokens))
    while True:
        everything = [*answers, *chain.from_iterable(others.values())]
        longest = max(_longest(everything), shortest)
        # One pass scores both the longest answer and the end of the context.
        scored = [len(each.tokens) + SHORT_REQUEST_TOKENS for each in everything]
        try:
            return await stack.enter_async_context(
                source_model(source, settings, longest, max([*scored, len(predictions.rows)]))
            )
        except Refused as refused:
            if longest == shortest:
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
