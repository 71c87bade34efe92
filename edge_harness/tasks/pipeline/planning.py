"""Plan all stages together: their inputs must match, and their budgets must fit side by side."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

from ...config.settings import dashed
from ...config.values import format_size
from ...errors import Refusal
from ...planning.fit import Fit
from ...planning.ledger import pools_within
from ...planning.plan import Demand, Plan
from ...planning.planner import choose_plan
from ...routes.table import Config
from ..planning import plan_by_task
from ..task import Task, task_of
from .file import STAGE_SETTINGS, StageTable
from .route import PIPELINE, PipelineBackend, PipelineRoute, in_stage

MISMATCH = "stage_mismatch"
_TOO_LARGE = "budget_exceeds_device"
_TEXT_GENERATION = "text-generation"
_SHORT_PROMPT = 64
_MARGIN = 0.98  # Free memory moves a little between one run and the next.
_IN_THE_TABLE = "A stage takes its own options as keys in the pipeline's file."


@dataclass(frozen=True)
class StagePlan:
    table: StageTable
    task: Task
    plan: Plan

    @property
    def name(self) -> str:
        return self.table.name

    @property
    def needs(self) -> dict[str, int]:
        return {demand.name: demand.needed_bytes for demand in self.plan.demands}

    def to_json(self) -> dict[str, Any]:
        described = {"name": self.name, **self.plan.to_json(), "task": self.task.name}
        return described | {"device": self.plan.route.device.kind}


@dataclass(frozen=True)
class PipelinePlan(Plan):
    """The `demands` are the totals of all stages."""

    stages: tuple[StagePlan, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return {**super().to_json(), "stages": [stage.to_json() for stage in self.stages]}


def plan_without_loading(config: Config) -> PipelinePlan:
    """Plan as `edge-harness plan` does: without waiting for another run, and for --hardware."""
    spec = config.routes[PIPELINE]
    backend = spec.backend
    assert isinstance(backend, PipelineBackend)
    plans = [choose_plan(it.config, to_run=False, by_task=plan_by_task) for it in backend.stages]
    return join_plans(backend.joined(spec, config.settings, [it.route for it in plans]), plans)


def join_plans(route: PipelineRoute, plans: Sequence[Plan]) -> PipelinePlan:
    """Return the joint plan, given each stage's plan for running alone."""
    stages = tuple(
        StagePlan(table, task_of(own), plan)
        for (table, own), plan in zip(route.stages, plans, strict=True)
    )
    free = {it.name: it.free_bytes for plan in plans for it in plan.demands}
    totals = add_up([stage.needs for stage in stages])
    demands = tuple(Demand(pool, size, free[pool]) for pool, size in totals.items())
    joint = [_too_large(stages, demand) for demand in demands if demand.is_short]
    own = [
        _of_stage(stage.name, refusal)
        for stage in stages
        for refusal in (() if stage.plan.admitted else stage.plan.refusals)
        if not (joint and refusal.code == _TOO_LARGE)  # Its remedy leaves no room for the others.
    ]
    refusals = (*_mismatches(stages), *own, *joint)
    dtype = "+".join(plan.dtype or "unknown" for plan in plans)
    return PipelinePlan(
        route, refusals, not refusals, dtype=dtype, demands=demands, task=PIPELINE, stages=stages
    )


def add_up(sizes: Sequence[Mapping[str, int]]) -> dict[str, int]:
    """Return each pool's total. Devices that share a pool, such as an NPU and the CPU, add up."""
    totals: Counter[str] = Counter()
    for each in sizes:
        totals.update(each)
    return {pool: _taken_from(pool, totals) for pool in totals}


def _taken_from(pool: str, sizes: Mapping[str, int]) -> int:
    return sum(sizes.get(name, 0) for name in pools_within(pool))


def _of_stage(name: str, refusal: Refusal) -> Refusal:
    names_an_option = any(f"--{dashed(it)}" in refusal.remedy for it in STAGE_SETTINGS)
    hint = f" {_IN_THE_TABLE}" if names_an_option else ""
    return in_stage(name, replace(refusal, remedy=refusal.remedy + hint))


def _mismatches(stages: Sequence[StagePlan]) -> Iterator[Refusal]:
    """Refuse a stage that cannot take what it would get."""

    def refusing(stage: StagePlan, message: str, remedy: str) -> Refusal:
        return in_stage(stage.name, Refusal(MISMATCH, message, remedy))

    def is_known(stage: StagePlan) -> bool:  # An unreadable model is taken for text generation.
        return bool(stage.plan.admitted or stage.plan.budget or stage.task.name != _TEXT_GENERATION)

    for stage in filter(is_known, stages):
        task, keys = stage.task, stage.table.keys
        if not task.takes:
            message = f"a {task.name} model cannot be a stage."
            yield refusing(stage, message, "Give a model that takes text, audio or a picture.")
        elif "prompt" in keys and task.takes != "text":
            yield refusing(stage, f"it takes {task.takes}, not text.", "Remove its prompt.")
        elif task.name != _TEXT_GENERATION and keys.keys() & {"system", "chat"}:
            yield refusing(stage, "it does not generate text.", "Remove its system and chat keys.")
        elif "system" in keys and not keys.get("chat", True):
            yield refusing(stage, "a system message needs a chat.", "Remove system or chat.")
    for before, stage in pairwise(stages):
        takes, gives = stage.task.takes, before.task.gives
        if is_known(before) and is_known(stage) and takes and before.task.takes and takes != gives:
            message = f'it takes {takes}, but stage "{before.name}" gives {gives}.'
            yield refusing(stage, message, "Reorder the stages, or add one that converts.")


def _too_large(stages: Sequence[StagePlan], demand: Demand) -> Refusal:
    """Name the first stage that does not fit beside those before it, and say what would fit."""
    pool, free = demand.name, demand.free_bytes or 0
    sizes = {it.name: size for it in stages if (size := _taken_from(pool, it.needs))}
    totals = zip(sizes, accumulate(sizes.values()), strict=True)
    name, total = next(it for it in totals if it[1] > free)
    left = free - total + sizes[name]
    listed = ", ".join(f"{each} {format_size(size)}" for each, size in sizes.items())
    message = (
        f"it needs {format_size(sizes[name])} of {pool}, and {format_size(left)} is left for it. "
        f"The stages need {format_size(demand.needed_bytes)} together ({listed}), "
        f"and {format_size(free)} is free."
    )
    users = sorted((it for it in stages if it.name in sizes), key=lambda it: -sizes[it.name])
    return in_stage(name, Refusal(_TOO_LARGE, message, _what_would_fit(users, demand)))


def _what_would_fit(largest_first: Sequence[StagePlan], demand: Demand) -> str:
    pool, free, first = demand.name, demand.free_bytes or 0, largest_first[0].plan
    limit = first.route.settings.memory_limit
    is_exact = free == limit or not (first.target and first.target.is_here)
    lacking = demand.needed_bytes - (free if is_exact else int(free * _MARGIN))
    for stage in largest_first:
        plan = stage.plan
        if plan.model and plan.dtype and plan.workload and plan.target and pool in stage.needs:
            fit = Fit(
                plan.route, plan.model.weights, plan.dtype, plan.workload, plan.target, plan.model
            )
            room = stage.needs | {pool: stage.needs[pool] - lacking}
            if changes := fit.changes_to_fit(room, plan.route.settings.max_tokens + _SHORT_PROMPT):
                lines = (f"{name} = {json.dumps(value)}" for name, value in changes.items())
                return f'In stage "{stage.name}", set {" and ".join(lines)}.'
    remedy = f"Free {format_size(max(lacking, 1 << 20))}{' or raise --memory-limit' * bool(limit)}"
    if (room_left := _taken_from(pool, largest_first[0].needs) - lacking) <= 0:
        return f"{remedy}, or choose smaller models."
    name = largest_first[0].name
    return f'{remedy}, or give stage "{name}" a model that needs at most {format_size(room_left)}.'
