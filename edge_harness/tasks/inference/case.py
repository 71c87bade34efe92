"""One model of an inference task on one route, with the measurements behind its criteria."""

import tempfile
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from pathlib import Path

from ...errors import BadInput, HarnessError, Refused, Unverified, WorkerError
from ...models.graphs.formats import QUANTISED_OP
from ...models.graphs.onnx_file import nodes_within
from ...models.graphs.outline import read_outline
from ...models.task_model import TaskModel, dtype_format
from ...planning.plan import Plan
from ...planning.target import target_of
from ...routes.resolve import ResolvedRoute
from ...sessions.placement import Placement
from ...worker.wire.tensors import Tensors
from ..checks import PlacementCheck
from ..outputs import least_snr_db
from ..task import Case
from ..workload import AbWorkload
from .accuracy import AccuracyCheck, measure_accuracy
from .data import Skipped, read_each
from .hint import commands_for
from .hooks import InferenceHooks
from .loader import ModelLoader, SourceSession, blaming_the_reference
from .memory import ModelMemory, measure_and_close
from .model import InferenceModel
from .parity import InferenceParity, compare_graph
from .planning import plan_model
from .timing import InferenceWorkload

_PARITY_SAMPLES, _TIMED_SAMPLES = 6, 16
_RECORDED_CALLS = 8
_FLOATS = ("float32", "float16", "bfloat16")


class InferenceCase(Case):
    task: InferenceHooks
    _model: InferenceModel | None = None
    _reference: SourceSession | InferenceModel | None = None
    _answers: "_Answers | None" = None
    _load_failed = False

    def __init__(self, task: InferenceHooks, route: ResolvedRoute) -> None:
        super().__init__(task, route)
        self.params = {"task": task.name}
        if not route.settings.data and "accuracy" not in route.settings.only:
            self.criteria = tuple(name for name in self.criteria if name != "accuracy")

    @cached_property
    def _planned(self) -> tuple[Plan, TaskModel | None]:
        return plan_model(self.task, self.route, target_of(self.route))

    @property
    def plan(self) -> Plan:
        return self._planned[0]

    @property
    def dtype(self) -> str | None:
        asked = None if self.route.settings.dtype == "auto" else self.route.settings.dtype
        return asked or (self.plan.dtype if "_planned" in vars(self) else None)

    @property
    def least_snr_db(self) -> float:
        return least_snr_db(self.route, dtype_format(str(self.plan.dtype)))

    @cached_property
    def loader(self) -> ModelLoader:
        plan, model = self._planned
        if not (plan.admitted and model):
            raise Refused(*plan.refusals)
        data = self.task.open_data(self.route.settings.data or self.task.built_in_data, model)
        return ModelLoader(self.task, plan, model, data)

    @cached_property
    def timed_samples(self) -> list[Tensors]:
        return self.loader.few(self.loader.timed, _TIMED_SAMPLES)

    def plan_without(self, device_kind: str) -> Plan:
        settings = replace(self.route.settings, mask=(*self.route.settings.mask, device_kind))
        masked = replace(self.route, settings=settings)
        return plan_model(self.task, masked, target_of(self.route))[0]

    def check_settings(self) -> None:
        if "accuracy" in self.route.settings.only and not self.route.settings.data:
            raise BadInput("The accuracy criterion needs samples. Give them as --data.")
        if self.plan.admitted:
            self._parity_samples  # noqa: B018 - reading them checks --data
            if self.route.settings.data:
                self.task.grader(self.loader.model, self.loader.data)  # It checks the labels.

    async def load(self) -> InferenceModel:
        return await self.model()

    async def model(self) -> InferenceModel:
        """Return the loaded model. Load it again if a test closed it or lost its worker."""
        if self._model and self._model.is_usable:
            return self._model
        if self._load_failed:
            raise Unverified("The model did not load, as an earlier test reported.")
        if self._model:
            await self._model.close()
            await self._model.raise_if_lost()
        try:
            self._model = await self._open_and_warm_up()
        except HarnessError:
            self._load_failed = True
            raise
        self.loaded_dtype, self.versions = self.plan.dtype, self._model.versions
        return self._model

    async def check_placement(self) -> PlacementCheck:
        model = await self.model()
        if self.route.needs_static_shapes:  # Each bucket is compiled, and placed, separately.
            self._run_largest_samples(model)
        parts = await self._observe_placement(model)
        names = {*model.program.loading.graphs}
        idle = [
            it for it in names if not any(f"{part} ".startswith(f"the {it} ") for part in parts)
        ]
        not_run = dict.fromkeys((f"the {it}" for it in idle), "The first sample did not need it.")
        lowest = vars(model.placement) if model.placement else {}
        return PlacementCheck(parts, not_run, {**lowest, "parts": parts})

    async def check_memory(self) -> ModelMemory:
        model = await self.model()
        self._run_largest_samples(model)
        await self._observe_answers()  # Parity then needs no second load.
        return await measure_and_close(model, self.loader.budget)

    async def check_parity(self) -> InferenceParity:
        parity, seen, loader = InferenceParity(), await self._observe_answers(), self.loader
        try:
            is_float = self.plan.dtype in _FLOATS and not seen.has_quantised_graph
            with blaming_the_reference():
                floats = {} if is_float else await loader.float_graphs()
            for name, path in seen.graphs.items():
                recorded = Path(seen.calls.name)
                await compare_graph(parity, self.route, name, path, floats.get(name), recorded)
            reference = await self._open_reference()
            answers, least_db, against = seen.answers, self.least_snr_db, "the reference"
            if floats:
                async with await loader.open_on_cpu(floats) as in_float:
                    answers = list(map(in_float.answer, self._parity_samples))
                least_db = least_snr_db(in_float.route, "fp32")
                against = "the reference, before quantisation"
            expected, check = (
                list(map(reference.answer, self._parity_samples)),
                self.task.check_answer,
            )
            parity.add_worst(against, list(map(check, answers, expected, repeat(least_db))))
            if parity.unmatched:
                bounds = repeat(self.least_snr_db)
                parity.add_unmatched(list(map(check, seen.answers, expected, bounds)))
        except Unverified as error:
            parity.unverified.append(str(error))
        return parity

    async def answer_for_parity(self, samples: list[Tensors]) -> list[Tensors]:
        """Make `check_parity` use these samples instead of the data's. Return their answers."""
        if list(map(id, samples)) != list(map(id, self._parity_samples)):
            self._parity_samples, self._answers = samples, None
        return (await self._observe_answers()).answers

    async def check_accuracy(self) -> AccuracyCheck:
        loader, asked = self.loader, self.route.settings.min_accuracy
        model, reference = await self.model(), await self._open_reference()
        calibration, scored = loader.split
        grader = self.task.grader(loader.model, loader.data)
        limit = grader.min_accuracy if asked is None else asked
        loader.data.warn_of_unread_labels()
        skipped = Skipped()
        calibrated = sum(1 for _ in read_each(loader.data.select(calibration), skipped))
        check = AccuracyCheck(
            grader.score_name, limit, skipped, calibrated, loader.data.fingerprint(scored)
        )
        samples = read_each(loader.data.select(scored), skipped)
        try:
            await measure_accuracy(
                check,
                grader,
                samples,
                lambda it: (model.answer(it), reference.answer(it)),
                len(scored),
            )
        finally:
            await grader.close()
        return check

    async def diagnose_commands(self) -> list[str]:
        model = await self.model()
        if not model.program.loading.graphs:
            return []
        is_exported = self.plan.dtype == "float32" and not self.loader.model.graphs
        floats = {} if is_exported else await self.loader.float_graphs()
        return await commands_for(model, self._parity_samples, floats, _RECORDED_CALLS)

    def workloads(self) -> list[AbWorkload]:
        return [InferenceWorkload(self.task, self.model, self.timed_samples, self.least_snr_db)]

    async def close(self) -> None:
        async with AsyncExitStack() as stack:
            for session in filter(None, (self._model, self._reference)):
                stack.push_async_callback(session.close)
        self._reference = None

    async def raise_if_lost(self) -> None:
        if self._model:
            await self._model.raise_if_lost()

    @cached_property
    def _parity_samples(self) -> list[Tensors]:
        """Calibration samples if there are any: values outside a range are not a fault."""
        calibration, scored = self.loader.split
        return self.loader.few(calibration or scored, _PARITY_SAMPLES)

    async def _open_and_warm_up(self) -> InferenceModel:
        model = await self.loader.open()
        try:
            model.answer(self._parity_samples[0])
            if not self.route.needs_static_shapes:  # Otherwise any call may have to compile.
                model.program.link.limit_calls("call_timeout")
            model.processor.link.limit_calls("call_timeout")
            await self._observe_placement(model)
        except BaseException as error:
            await model.close()
            if isinstance(error, WorkerError) and error.detail:
                message = f"it cannot run {self.route.settings.model}: {error.detail}\n"
                remedy = "Fix the problem that is reported, or check --task and --route."
                refusal = self.route.refusing("provider_declined_graph", message, remedy)
                raise Refused(refusal) from None
            raise
        return model

    async def _observe_placement(self, model: InferenceModel) -> dict[str, Placement]:
        parts = await model.program.placements()
        model.placement = min(parts.values(), key=lambda it: it.fraction or 0, default=None)
        self._record_device(list(parts.values()))
        return parts

    def _run_largest_samples(self, model: InferenceModel) -> None:
        for sample in self.task.largest_samples(model.model):
            model.answer(sample)

    async def _observe_answers(self) -> "_Answers":
        if self._answers is None:
            model, (first, *others) = await self.model(), self._parity_samples
            calls = tempfile.TemporaryDirectory("-edge-harness")
            await model.program.record_calls(Path(calls.name), _RECORDED_CALLS)
            answers = [model.answer(first)]
            await model.program.record_calls(None)
            answers += map(model.answer, others)
            self._answers = _Answers(answers, dict(model.program.loading.graphs), calls)
        return self._answers

    async def _open_reference(self) -> SourceSession | InferenceModel:
        with blaming_the_reference():
            self._reference = self._reference or await self.loader.open_reference()
        return self._reference


@dataclass(frozen=True)
class _Answers:
    """The device's answers to the parity samples, and the calls of its graphs for the first."""

    answers: list[Tensors]
    graphs: dict[str, Path]
    calls: "tempfile.TemporaryDirectory[str]"

    @property
    def has_quantised_graph(self) -> bool:
        """Whether any node rounds to integers, which a graph that is mostly float can do too."""
        nodes = (
            node for it in self.graphs.values() for node in nodes_within(read_outline(it).graph)
        )
        return any(QUANTISED_OP.search(node.op_type) for node in nodes)
