"""Read the peak memory of a model's two workers, and check that the memory is released."""

from dataclasses import dataclass, replace

from ...client.memory import MemoryUse
from ...config.values import format_size
from ...planning.budget import Budget
from ...planning.target import target_of
from .model import InferenceModel


@dataclass(frozen=True)
class ModelMemory:
    """The evidence of the memory criterion, under the names that text generation has for it."""

    peak_bytes: int | None
    budget_bytes: int
    overruns: list[str]
    measured: MemoryUse
    processor_peak_bytes: int | None
    """The pre-processing's part of the peak."""
    worker_gone: bool
    reservation_returned: bool
    budget: Budget

    is_full, why_unverified = True, None
    remedy = "If the runtime really needs that much, raise runtime-reserve in the route's table."

    def __str__(self) -> str:
        peak = "unmeasured" if self.peak_bytes is None else format_size(self.peak_bytes)
        return f"peak {peak} of a budget of {format_size(self.budget_bytes)}"


async def measure_and_close(model: InferenceModel, budget: Budget) -> ModelMemory:
    workers, target = (model.program.worker, model.processor.worker), target_of(model.route)
    program, processor = [await worker.memory() for worker in workers]
    await model.close()
    both = program.peak_bytes and processor.peak_bytes and program.peak_bytes + processor.peak_bytes
    measured = replace(program, peak_bytes=both)
    peaks, allowed = measured.by_pool(target), target.needs(budget.peak_bytes, budget.host_bytes)
    is_measured = both and (program.device_peak_bytes or "gpu" not in model.route.device.kind)
    return ModelMemory(
        peak_bytes=peaks[next(iter(allowed))] if is_measured else None,
        budget_bytes=budget.peak_bytes,
        overruns=[
            f"{format_size(peaks[pool])} of {pool}, against {format_size(size)}"
            for pool, size in allowed.items()
            if peaks[pool] > size
        ],
        measured=measured,
        processor_peak_bytes=processor.peak_bytes,
        worker_gone=all(worker.is_gone for worker in workers),
        reservation_returned=not any(worker.reservation.is_held for worker in workers),
        budget=budget,
    )
