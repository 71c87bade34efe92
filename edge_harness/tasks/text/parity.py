"""Are these the right tokens? Ask the plain runtime, and the model that was exported."""

from dataclasses import dataclass, field

from ...errors import Refused, Unverified, WorkerError
from ...planning.plan import Plan
from ..graph.outputs import OutputCheck
from .agreement import OWN_FILE_BOUND, SOURCE_BOUNDS, Agreement, Bound, Comparison, compare
from .case import Trial
from .probe import ProbePart
from .prompts import Generation, Generations
from .references import Judge, plain_runtime, read_source, source_model
from .server_parity import ServerParity, judge_server


@dataclass
class Parity:
    probe: dict[str, list[OutputCheck]] = field(default_factory=dict)
    """Its outputs, under what they were compared with."""
    path: list[Comparison] = field(default_factory=list)
    reference: Agreement | None = None
    own_file_on_cpu: Agreement | None = None
    """For a quantised model on another device. On the CPU, `path` is this check."""
    server: ServerParity | None = None
    """What was compared, on a server."""
    left_out: list[str] = field(default_factory=list)
    """The prompts that did not fit in the context."""
    cpu_cannot_run_it: str | None = None
    unverified: list[str] = field(default_factory=list)
    judge_versions: dict[str, str] = field(default_factory=dict)

    def divergences(self) -> list[Comparison]:
        return [each for each in self.path if each.first_divergence is not None]

    def agreements(self) -> list[Agreement]:
        return [each for each in (self.reference, self.own_file_on_cpu) if each]

    def probe_outputs(self) -> list[tuple[str, OutputCheck]]:
        return [(against, each) for against, checks in self.probe.items() for each in checks]

    def __str__(self) -> str:
        lines = [
            f"the probe against {against}: {', '.join(map(str, checks))}"
            for against, checks in self.probe.items()
            if checks
        ]
        if self.path:
            equal = len(self.path) - len(self.divergences())
            lines.append(f"{equal} of {len(self.path)} equal the plain runtime's")
        if self.path and self.reference:
            lines[-1] += f"; {self.reference.top_choice:.1%} are the source's top choice"
        if self.server and self.reference:
            lines.append(f"{self.reference.top_choice:.1%} are the source's top choice")
            lines.append(str(self.server))
        if self.left_out:
            lines.append(f"too long for --max-model-len, and left out: {', '.join(self.left_out)}")
        return "\n".join(lines)


async def check_parity(trial: Trial) -> Parity:
    if trial.route.server:
        seen, agreement, versions = await judge_server(trial)
        return Parity(
            reference=agreement,
            server=seen,
            left_out=list((await trial.generations()).too_long),
            unverified=seen.doubts(),
            judge_versions=versions,
        )
    parity = Parity()
    generations = await trial.generations() if trial.runs_text else None
    await trial.close()  # The judges load one after another, in the room that this leaves.
    _note_probe(parity, await trial.probe())
    if generations:
        parity.left_out = list(generations.too_long)
        await _judge_tokens(parity, trial.plan, generations)
    return parity


def _note_probe(parity: Parity, parts: list[ProbePart]) -> None:
    for part in parts:
        parity.probe.setdefault("its own file on the CPU", []).extend(part.report.outputs)
        parity.probe.setdefault("the source model", []).extend(part.against_source)
        if not part.report.admitted:
            parity.unverified.append(f"The probe's {part.name} was not seen to run on the device.")
    parity.unverified += [str(each) for _, each in parity.probe_outputs() if each.ok is None]


async def _judge_tokens(parity: Parity, plan: Plan, generations: Generations) -> None:
    if not any(each.token_ids for each in generations.done):
        parity.unverified.append("No token came. Lower --max-tokens or raise --max-model-len.")
        return
    try:
        await _ask_plain_runtime(parity, plan, generations)
    except Refused as refused:
        parity.unverified.append(str(refused))
    try:
        await _ask_source(parity, plan, generations.done)
    except (Refused, Unverified, WorkerError) as error:
        parity.unverified.append(
            f"No reference: {error} Give the model's source checkpoint as --reference."
        )


async def _ask_plain_runtime(parity: Parity, plan: Plan, generations: Generations) -> None:
    async with plain_runtime(plan) as plain:
        for each in generations.done:
            expected = await plain.generate(each.prompt_ids, generations.asked_tokens)
            parity.path.append(compare(each.name, each.token_ids or [], expected))
    # A loose bound suits a quantised model's distance from its source, and could hide a fault.
    if str(plan.dtype).startswith("int") and not plan.route.uses_cpu_provider:
        try:
            async with plain_runtime(plan, on_cpu=True) as cpu:
                parity.own_file_on_cpu = await _score(cpu, generations.done, OWN_FILE_BOUND)
        except WorkerError as error:
            if not plan.uses_genai:
                raise
            parity.cpu_cannot_run_it = str(error)  # A vendor's own operators have no CPU form.


async def _ask_source(parity: Parity, plan: Plan, done: list[Generation]) -> None:
    halved = plan.dtype == "float32" and plan.route.float32_runs_as == "fp16"
    bound = SOURCE_BOUNDS.get("float16" if halved else str(plan.dtype))
    if bound is None:
        raise Unverified(f"its precision ({plan.dtype}) has no bound; --dtype can state another.")
    tokens = max(len(each.prompt_ids) + each.usage.completion_tokens for each in done)
    judged_tokens = max(each.usage.completion_tokens for each in done)
    settings = plan.route.settings
    model = read_source(settings, plan.model)
    async with source_model(model, settings, tokens, judged_tokens) as source:
        parity.judge_versions = source.worker.versions
        parity.reference = await _score(source, done, bound)


async def _score(judge: Judge, done: list[Generation], bound: Bound) -> Agreement:
    gaps, prompts = [], []
    for each in done:
        if each.token_ids:
            scores = await judge.score(each.prompt_ids, each.token_ids)
            gaps.append(scores.gaps)
            prompts.append(compare(each.name, each.token_ids, scores.choices))
    return Agreement.of(judge.name, gaps, prompts, bound)
