"""Check that a plan fits in memory. If not, find the smallest change of options that fits."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from ..config.values import format_size
from ..errors import Refusal
from ..machine import laptop
from ..machine.hardware import HOST_RAM
from ..models.model import Model
from ..routes.resolve import resolve_helper
from ..routes.route import EXPORTER
from .budget import Budget, Job
from .ledger import memory_refusal
from .plan import Demand, Offload
from .precision import dtypes_on

_SHORTEST_USEFUL_CONTEXT = 16
_MARGIN = 0.98  # Free memory moves a little between one run and the next.
_ELSEWHERE = "export it on another host and give that folder as --model."


@dataclass(frozen=True)
class Fit(Job):
    """A job compared with the free memory of its pools."""

    model: Model

    @cached_property
    def budget(self) -> Budget:
        return self.route.spec.backend.budget(self)

    @property
    def needs(self) -> dict[str, int]:
        return self.target.needs(self.budget.peak_bytes, self.budget.host_bytes)

    @cached_property
    def demands(self) -> tuple[Demand, ...]:
        return tuple(Demand(pool, size, self._free(pool)) for pool, size in self.needs.items())

    @cached_property
    def offload(self) -> Offload | None:
        if "gpu_layers" not in self.route.spec.features:
            return None
        layers, room = self.weights.architecture.layers + 1, self._rooms
        fitting = (it for it in range(layers, 0, -1) if self._with_layers(it)._fits(room))
        is_known = self.demands[0].name in room
        return Offload(layers, self.gpu_layers, next(fitting, 0) if is_known else None)

    def _with_layers(self, count: int) -> "Fit":
        settings = replace(self.route.settings, gpu_layers=count)
        return replace(self, route=replace(self.route, settings=settings))

    def _fits(self, room: dict[str, int]) -> bool:
        return all(self.needs[pool] <= room[pool] for pool in room)

    def refusals(self) -> Iterator[Refusal]:
        name = self.model.files.name
        for short in (demand for demand in self.demands if demand.is_short):
            purpose = f"{name} in {self.dtype} on {self.route.name}"
            free = short.free_bytes or 0
            yield memory_refusal(purpose, short.name, short.needed_bytes, free, self._remedy)
        if (export := self._export()) is None:
            return
        if missing := resolve_helper(EXPORTER, self.route.settings, quick=True).refusal:
            message = f"{name} is not exported yet. {missing.message}"
            yield Refusal("no_exported_graph", message, f"{missing.remedy} Or {_ELSEWHERE}")
        elif export.is_short:
            remedy, free = f"Free some memory, or {_ELSEWHERE}", export.free_bytes or 0
            yield memory_refusal(
                f"Exporting {name}", export.name, export.needed_bytes, free, remedy
            )

    def changes_to_fit(
        self, room: dict[str, int], shortest: int = _SHORTEST_USEFUL_CONTEXT
    ) -> dict[str, str | int] | None:
        """Return the options with which the job fits in `room`, or None if no options do."""
        for variant, changes in self._variants():
            context = variant._longest_context(room, shortest)
            if context and not ((export := variant._export()) and export.is_short):
                is_shorter = context < self.workload.max_model_len
                return changes | ({"max-model-len": context} if is_shorter else {})
        return None

    def _free(self, pool: str) -> int | None:
        return self.target.ledger.free(pool, self.route.settings.memory_limit)

    def _export(self) -> Demand | None:
        """Return the memory needed to export the model, if this host still has to export it."""
        backend = self.route.spec.backend
        needed = self.target.is_here and backend.export_bytes(self, self.model.files)
        # Under --ssh the laptop exports, and checks its own memory then.
        free = None if laptop.is_attached() else self._free(HOST_RAM)
        return Demand(HOST_RAM, needed, free) if needed else None

    @cached_property
    def _rooms(self) -> dict[str, int]:
        return {it.name: self._room(it) for it in self.demands if it.free_bytes is not None}

    @cached_property
    def _remedy(self) -> str:
        if self.offload and self.offload.fitting:
            return f"Pass --gpu-layers {self.offload.fitting}."
        room = self._rooms
        if (changes := self.changes_to_fit(room)) is not None:
            return f"Pass {' '.join(f'--{name} {value}' for name, value in changes.items())}."
        needs = {**self.needs}
        if (export := self._export()) and not laptop.is_attached():
            needs[export.name] = max(export.needed_bytes, needs.get(export.name, 0))
        lacking = max(1 << 20, *(needs[pool] - room[pool] for pool in room))
        limited = " or raise --memory-limit" if self.route.settings.memory_limit else ""
        return f"Free {format_size(lacking)}{limited}, or choose a smaller model."

    def _room(self, demand: Demand) -> int:
        """Return the usable memory. Only a live reading gets a margin; a limit is exact."""
        free = demand.free_bytes or 0
        if not self.target.is_here or (live := self.target.ledger.free(demand.name)) is None:
            return free
        return min(free, int(live * _MARGIN))

    def _variants(self) -> Iterator[tuple["Fit", dict[str, str | int]]]:
        """Yield this job and its variants (one sequence, other dtypes), each with its options."""
        dtypes = [self.dtype]
        if self.model.is_source:
            dtypes += dtypes_on(self.route.spec, self.target.device)
        for dtype in dict.fromkeys(dtypes):
            for sequences in dict.fromkeys((self.workload.max_num_seqs, 1)):
                options: dict[str, str | int] = {} if dtype == self.dtype else {"dtype": dtype}
                options |= {} if sequences == self.workload.max_num_seqs else {"max-num-seqs": 1}
                workload = replace(self.workload, max_num_seqs=sequences)
                yield replace(self, dtype=dtype, workload=workload), options

    def _longest_context(self, room: dict[str, int], shortest: int) -> int | None:
        def overflows(context: int) -> bool:
            workload = replace(self.workload, max_model_len=context)
            return not replace(self, workload=workload)._fits(room)

        asked = self.workload.max_model_len
        contexts = range(min(shortest, asked), asked + 1)
        fitting = bisect_left(contexts, True, key=overflows)
        return contexts[fitting - 1] if fitting else None
