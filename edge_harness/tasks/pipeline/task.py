"""A pipeline as one case: its stages' own cases, planned, loaded and checked together."""

import hashlib
import logging
from functools import cached_property
from types import MappingProxyType

from ...config.settings import CRITERIA, dashed
from ...errors import BadInput, HarnessError, Refused, Unverified
from ...planning.plan import Plan
from ...routes.resolve import ResolvedRoute
from ...sessions.session import Observable
from ...worker.wire.tensors import Tensors
from ..checks import PlacementCheck
from ..inference.accuracy import AccuracyCheck
from ..task import Case, Task
from ..workload import AbWorkload
from .criteria.answers import Answers, answer_each
from .criteria.cancellation import Cancellations, cancel_in_each_stage
from .criteria.memory import PipelineMemory, measure_and_close
from .criteria.parity import PipelineParity, calls_to_compare, check_stage
from .criteria.slow_consumer import SlowConsumer, read_slowly
from .planning import MISMATCH, PipelinePlan, join_plans
from .route import PIPELINE, PipelineRoute
from .running.model import Pipeline
from .running.request import PipelineRequest
from .running.stages import InferenceStage, Stage, TextStage, stage_of
from .timing import METRICS, PipelineWorkload

log = logging.getLogger(__name__)

_CHECKED_SAMPLES, _TIMED_SAMPLES = 6, 16
# These change the work or the speed, so a change of one starts a new series in the history.
_IDENTITY = (
    *("model", "dtype", "device", "threads", "max_tokens", "max_model_len", "genai"),
    *("max_num_batched_tokens", "cuda_graphs", "compile", "cpu_offload", "gpu_layers", "kv_dtype"),
)


class PipelineTask(Task):
    name = PIPELINE
    criteria = MappingProxyType(dict.fromkeys(CRITERIA))
    benchmarks = (PIPELINE,)
    metrics = MappingProxyType({PIPELINE: tuple(METRICS)})
    ignored_settings = frozenset(
        {"inputs", "dim", "prompt_tokens", "gen_tokens", "context_tokens", "concurrency", "graph"}
    )
    priority = -100

    def recognises(self, route: ResolvedRoute) -> bool:
        return isinstance(route, PipelineRoute)

    def case(self, route: ResolvedRoute) -> "PipelineCase":
        if not isinstance(route, PipelineRoute):
            raise BadInput("A pipeline is not a --task. Give its file as --pipeline.")
        return PipelineCase(self, route)


class PipelineCase(Case):
    route: PipelineRoute
    _answers: Answers | None = None
    _load_failed = _answering_failed = False

    def __init__(self, task: Task, route: PipelineRoute) -> None:
        super().__init__(task, route)
        self.stages = [stage_of(table, own) for table, own in route.stages]
        self.params = {"task": PIPELINE, "stages": _describe(self.stages)}
        self._pipeline = Pipeline(self.stages)
        self._other_requests: list[PipelineRequest] = []
        """The requests after a pause or a cancel, whose tokens parity checks too."""
        is_scored = isinstance(self.stages[0], InferenceStage) and route.settings.data
        applies = {
            "placement": any(stage.observes(Observable.PLACEMENT) for stage in self.stages),
            "memory": any(stage.is_ours for stage in self.stages),
            "accuracy": bool(is_scored) or "accuracy" in route.settings.only,
        }
        self.criteria = tuple(name for name in self.criteria if applies.get(name, True))

    @cached_property
    def plan(self) -> PipelinePlan:
        return join_plans(self.route, [_plan_of(stage, None) for stage in self.stages])

    @property
    def dtype(self) -> str | None:
        return self.plan.dtype if "plan" in vars(self) else None

    @cached_property
    def timed_samples(self) -> list[Tensors]:
        return self._samples(_TIMED_SAMPLES, to_time=True)

    @cached_property
    def fingerprint(self) -> str:
        """A short text that changes with the samples that are timed."""
        digest = hashlib.sha256()
        for array in (it for sample in self.timed_samples for it in sample.values()):
            digest.update(array.tobytes())
        return f"{len(self.timed_samples)} samples ({digest.hexdigest()[:8]})"

    def plan_without(self, device_kind: str) -> Plan:
        return join_plans(self.route, [_plan_of(stage, device_kind) for stage in self.stages])

    def check_settings(self) -> None:
        if mismatches := [it for it in self.plan.refusals if it.code == MISMATCH]:
            raise BadInput(f"{mismatches[0].message} {mismatches[0].remedy}")
        first = self.stages[0]
        if "accuracy" in self.route.settings.only and not (
            isinstance(first, InferenceStage) and first.route.settings.data
        ):
            raise BadInput(
                "The accuracy criterion scores the first stage on the samples of --data. "
                "It needs --data, and a first stage that does not generate text."
            )
        for stage in self.stages:
            with stage.named_in_errors():
                stage.case.check_settings()
        if self.plan.admitted:
            self._samples(1)

    def _warn_of_ignored(self) -> None:
        for stage in self.stages:
            unused = stage.task.ignored_settings | stage.route.spec.backend.ignored_settings
            for name in sorted(unused.intersection(stage.table.settings) - {"data"}):
                log.warning('"%s" has no effect in stage "%s".', dashed(name), stage.name)

    async def load(self) -> Pipeline:
        return await self.model()

    async def model(self) -> Pipeline:
        """Return the loaded pipeline. Load it again if a test closed it or lost a stage."""
        if self._pipeline.is_usable:
            return self._pipeline
        if self._load_failed:
            raise Unverified("The pipeline did not load, as an earlier test reported.")
        await self._pipeline.raise_if_lost()
        if not self.loaded_dtype:
            self._warn_of_ignored()
        try:
            await self._pipeline.load(self.plan)
        except HarnessError:
            self._load_failed = True
            raise
        self.loaded_dtype = self.plan.dtype
        self.versions = {
            f"{stage.name}.{package}": version
            for stage in self.stages
            for package, version in stage.case.versions.items()
        }
        self._record_devices()
        return self._pipeline

    async def answers(self) -> Answers:
        """Return the chain's answers to a few samples, which are requested once."""
        if self._answering_failed:
            raise Unverified("The samples did not finish, as an earlier test reported.")
        if self._answers is None:
            pipeline = await self.model()
            try:
                self._answers = await answer_each(pipeline, self._samples(_CHECKED_SAMPLES))
            except HarnessError:
                self._answering_failed = True
                raise
        return self._answers

    async def check_slow_consumer(self) -> SlowConsumer:
        longest = max(await self._with_output(), key=lambda request: len(request.arrivals))
        seen, request = await read_slowly(await self.model(), longest.sample)
        self._other_requests.append(request)
        return seen

    async def check_cancellation(self) -> Cancellations:
        answered = await self._with_output()
        seen, repeats = await cancel_in_each_stage(await self.model(), answered)
        self._other_requests += repeats
        if seen.still_working:
            await self.close()  # The next criterion must not meet that request.
        return seen

    async def check_placement(self) -> PlacementCheck:
        await self.model()
        check = PlacementCheck(evidence={"stages": {}})
        for stage in (it for it in self.stages if it.observes(Observable.PLACEMENT)):
            with stage.named_in_errors():
                own = await stage.check_placement()
            where = f' of stage "{stage.name}"'
            check.parts |= {part + where: it for part, it in own.parts.items()}
            check.not_run |= {part + where: it for part, it in own.not_run.items()}
            least = stage.route.settings.min_placement
            check.minimums |= {part + where: least for part in own.parts}
            check.evidence["stages"][stage.name] = own.parts
        unseen = [it.name for it in self.stages if not it.observes(Observable.PLACEMENT)]
        check.note = "\n".join(f"{name}: on a server, and not checked" for name in unseen) or None
        self._record_devices()
        return check

    async def check_accuracy(self) -> AccuracyCheck:
        """Score the first stage, because the labels in --data are those of its input."""
        first = self.stages[0]
        assert isinstance(first, InferenceStage)
        await self.model()
        for stage in self.stages[1:]:  # Make room for the reference.
            await stage.case.close()
        with first.named_in_errors():
            return await first.case.check_accuracy()

    async def check_memory(self) -> PipelineMemory:
        answered = (await self.answers()).requests
        await (await (await self.model()).start(answered[0].sample)).finish()
        for stage in self.stages:  # Parity then needs no second load.
            if isinstance(stage, InferenceStage) and (calls := calls_to_compare(stage, answered)):
                with stage.named_in_errors():
                    await stage.case.answer_for_parity([call.sample for call in calls])
        return await measure_and_close(self.stages, self.plan)

    async def check_parity(self) -> PipelineParity:
        answered, parity = (await self.answers()).requests, PipelineParity()
        await self.close()  # Each stage and its references load in turn.
        await self.raise_if_lost()
        for stage in self.stages:
            try:
                with stage.named_in_errors():
                    await check_stage(parity, stage, answered, self._other_requests)
            finally:
                await stage.case.close()
        return parity

    def workloads(self) -> list[AbWorkload]:
        if not self.plan.admitted:
            raise Refused(*self.plan.refusals)
        return [PipelineWorkload(self.stages, self.model, self.timed_samples)]

    def sample_as_asked(self) -> None:
        """Let the language models use their temperature, as `run` does."""
        for stage in (it for it in self.stages if isinstance(it, TextStage)):
            stage.is_greedy = False

    async def close(self) -> None:
        await self._pipeline.close()

    async def raise_if_lost(self) -> None:
        await self._pipeline.raise_if_lost()

    def _samples(self, most: int, to_time: bool = False) -> list[Tensors]:
        with self.stages[0].named_in_errors():
            return self.stages[0].samples(most, to_time)

    async def _with_output(self) -> list[PipelineRequest]:
        if not (requests := (await self.answers()).with_output):
            raise Unverified("No sample gave any output. The prompts criterion says why.")
        return requests

    def _record_devices(self) -> None:
        seen = ((it.name, it.case.observed_device or "an unknown device") for it in self.stages)
        self.observed_device = "; ".join(f"{device} ({name})" for name, device in seen)


def _plan_of(stage: Stage, masked: str | None) -> Plan:
    with stage.named_in_errors():
        plan = stage.case.plan_without(masked) if masked else stage.case.plan
    assert plan
    return plan


def _describe(stages: list[Stage]) -> str:
    """Return each stage's route, with a digest of the settings that change its work."""
    settings = [
        (
            [getattr(stage.route.settings, name) for name in _IDENTITY],
            [stage.table.keys.get(it) for it in ("prompt", "system", "chat", "provider_options")],
        )
        for stage in stages
    ]
    digest = hashlib.sha256(ascii(settings).encode()).hexdigest()[:6]
    return f"{', '.join(f'{stage.name} on {stage.route.name}' for stage in stages)} ({digest})"
