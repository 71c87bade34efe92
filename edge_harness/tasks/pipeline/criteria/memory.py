"""Add up the stages' peak memory, pool by pool, and compare it with the joint budget."""

from dataclasses import dataclass

from ....client.memory import MemoryUse
from ....config.values import format_size
from ....planning.target import target_of
from ...inference.memory import ModelMemory
from ...text.memory import MemoryCheck
from ..planning import PipelinePlan, add_up
from ..running.stages import InferenceStage, Stage, TextStage


@dataclass(frozen=True)
class PoolUse:
    name: str
    peak_bytes: int
    budget_bytes: int


@dataclass(frozen=True)
class PipelineMemory:
    """The evidence of the memory criterion, under the names that a single model has for it."""

    peak_bytes: int | None
    """The peak of the pool that is nearest to its budget. None if any part was not measured."""
    budget_bytes: int
    overruns: list[str]
    pools: list[PoolUse]
    stages: dict[str, MemoryCheck | ModelMemory]
    not_measured: list[str]
    """The stages on a user's server, which have no budget."""
    measured: MemoryUse
    worker_gone: bool
    reservation_returned: bool
    why_unverified: str | None

    is_full = True
    remedy = "If a runtime really needs that much, raise runtime-reserve in its stage's table."

    def __str__(self) -> str:
        lines = [
            f"joint peak {format_size(it.peak_bytes)} of a budget of "
            f"{format_size(it.budget_bytes)} in {it.name}"
            for it in self.pools
        ]
        lines += [f"{name}: {seen}" for name, seen in self.stages.items()]
        lines += [f"{name}: on a server, and not counted" for name in self.not_measured]
        return "\n".join(lines)


async def measure_and_close(stages: list[Stage], plan: PipelinePlan) -> PipelineMemory:
    """Give each loaded stage its largest input, read its peak, and close it.

    The sum of the peaks is what the stages need if their largest inputs coincide.
    """
    seen: dict[str, MemoryCheck | ModelMemory] = {}
    by_pool = []
    for stage in (it for it in stages if it.is_ours):
        assert isinstance(stage, TextStage | InferenceStage)
        with stage.named_in_errors():
            seen[stage.name] = await stage.case.check_memory()
        by_pool.append(seen[stage.name].measured.by_pool(target_of(stage.route)))
    peaks = add_up(by_pool)
    pools = [PoolUse(it.name, peaks[it.name], it.needed_bytes) for it in plan.demands]
    fullest = max(pools, key=lambda pool: pool.peak_bytes / max(1, pool.budget_bytes))
    doubts = [f'Stage "{name}": {why}' for name, it in seen.items() if (why := _doubt(it))]
    in_ram = sum(it.measured.peak_bytes or 0 for it in seen.values())
    return PipelineMemory(
        peak_bytes=fullest.peak_bytes if all(it.peak_bytes for it in seen.values()) else None,
        budget_bytes=fullest.budget_bytes,
        overruns=[_overrun(it, seen) for it in pools if it.peak_bytes > it.budget_bytes],
        pools=pools,
        stages=seen,
        not_measured=[stage.name for stage in stages if not stage.is_ours],
        measured=MemoryUse(in_ram, None, None),
        worker_gone=all(it.worker_gone for it in seen.values()),
        reservation_returned=all(it.reservation_returned for it in seen.values()),
        why_unverified=" ".join(doubts) or None,
    )


def _overrun(pool: PoolUse, stages: dict[str, MemoryCheck | ModelMemory]) -> str:
    over = " and ".join(f'"{name}"' for name, seen in stages.items() if seen.overruns)
    sizes = f"{format_size(pool.peak_bytes)} of {pool.name}, against "
    return f"{sizes}{format_size(pool.budget_bytes)}, because of stage {over}"


def _doubt(seen: MemoryCheck | ModelMemory) -> str | None:
    if seen.why_unverified:
        return seen.why_unverified
    if seen.peak_bytes is None:
        return "Its peak memory could not be measured."
    return None if seen.is_full else "Its context could not be filled."
