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
    peak_bytes, overruns = measured.against(budget, target)
    is_measured = both and (program.device_peak_bytes or "gpu" not in model.route.device.kind)
    return ModelMemory(
        peak_bytes=peak_bytes if is_measured else None,
        budget_bytes=budget.peak_bytes,
        overruns=overruns,
        measured=measured,
        processor_peak_bytes=processor.peak_bytes,
        worker_gone=all(worker.is_gone for worker in workers),
        reservation_returned=not any(worker.reservation.is_held for worker in workers),
        budget=budget,
    )
