"""A task is one kind of model. A case is one model of that kind on one route."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ..config.entry_points import instantiate_all
from ..config.values import suggest
from ..errors import BadInput, HarnessError, Unverified
from ..planning.plan import Plan
from ..planning.target import Target
from ..routes.resolve import ResolvedRoute
from ..sessions.placement import Placement
from ..sessions.session import Observable
from ..sessions.text import TextEngine
from ..worker.wire.tensors import Tensors
from .checks import ParityCheck, PlacementCheck
from .workload import AbWorkload


class Task(ABC):
    """A package registers a subclass in the entry-point group `edge_harness.tasks`."""

    name: str
    criteria: Mapping[str, Observable | None]
    """The task's criteria, each with what a session must observe for that criterion to apply."""
    benchmarks: tuple[str, ...]
    metrics: Mapping[str, Iterable[str]] | None = None
    """The metrics that the task itself gives each criterion or benchmark. With them, a wrong
    name in --limit is refused before the run. With None, it is refused after the run."""
    ignored_settings: frozenset[str] = frozenset()
    """The settings that have no effect on this kind of model."""
    takes: str | None = None
    """The kind of input, such as "text", "audio" or "a picture". A pipeline's stage needs one."""
    gives = "an answer that no stage takes"
    """The kind of output. In a pipeline, it must be the kind that the next stage takes."""
    priority = 0
    """The order in which tasks are offered a model, lowest first."""

    @abstractmethod
    def recognises(self, route: ResolvedRoute) -> bool:
        """Return whether the route's `settings.model` is a model of this kind."""

    @abstractmethod
    def case(self, route: ResolvedRoute) -> "Case":
        """Return the case for the route's model. Nothing is loaded yet."""

    def plan(self, route: ResolvedRoute, target: Target) -> Plan | None:
        """Return the answer of `edge-harness plan`, or None to plan as for text generation."""
        return None


class Case(ABC):
    """One model on one route, which gets one verdict. It keeps the state that its tests share."""

    def __init__(self, task: Task, route: ResolvedRoute) -> None:
        self.task, self.route, self.versions = task, route, route.versions
        observed = {None, *route.spec.backend.observes_on(route)}
        self.criteria = tuple(name for name, need in task.criteria.items() if need in observed)
        self.observed_device: str | None = None
        self.loaded_dtype: str | None = None
        self.params: dict[str, object] = {}
        """More params for each of the case's records."""
        self.weight_bytes: int | None = None
        """The size of the weights in the type that they were loaded in, if that is known."""

    @property
    def dtype(self) -> str | None:
        """The type that the model runs in. None until the model has been read."""
        return self.loaded_dtype

    @property
    def plan(self) -> Plan | None:
        """The memory plan. None for a task that has no memory model."""
        return None

    def plan_without(self, device_kind: str) -> Plan | None:
        """Plan again with that kind of device masked."""
        return None

    @abstractmethod
    def check_settings(self) -> None:
        """Raise BadInput for a wrong option before any test runs, so that a typo is not a FAIL."""

    @abstractmethod
    async def load(self) -> object:
        """Load the model. Raise Refused or WorkerError if that fails."""

    @abstractmethod
    async def check_parity(self) -> ParityCheck:
        """Compare the model's outputs with the reference's."""

    @abstractmethod
    async def check_placement(self) -> PlacementCheck:
        """Measure where each part of the model runs."""

    async def diagnose_commands(self) -> list[str]:
        """Return the commands that look for the faulty node, after a failed check."""
        return []

    async def failure_hints(self) -> list[str]:
        """Return `diagnose_commands`, or nothing if they fail. The failed check matters more."""
        try:
            return await self.diagnose_commands()
        except (HarnessError, OSError):
            return []

    async def model(self) -> Callable[[Any], Awaitable[Any]]:
        """Return the loaded model, as the `edge_model` fixture gives it."""
        raise Unverified(f"A {self.task.name} model has no edge_model.")

    async def engine(self) -> TextEngine:
        raise Unverified(f"{self.route.settings.model} is not a model that generates text.")

    def has_graph_for(self, family: str | None) -> bool:
        """Return whether the graph benchmarks can run on this family. Their default is ONNX."""
        return family == "onnx"

    async def graph_to_time(self) -> tuple[Path, Tensors | None] | None:
        """Return a graph of this model, and its inputs, for the graph benchmarks."""
        return None

    def workloads(self) -> list[AbWorkload]:
        """Return the work that `ab` measures. Plan here, but load nothing yet."""
        raise BadInput(f"ab cannot measure a {self.task.name} model. Use bench and compare.")

    async def close(self) -> None:  # noqa: B027 - a case need not keep anything loaded
        """Unload the model."""

    async def raise_if_lost(self) -> None:  # noqa: B027
        """Raise WorkerError if the worker died while no test was waiting for it."""

    def _record_device(self, placements: list[Placement | None]) -> None:
        """Record where the work was seen to run, which can differ from the route's device."""
        shares = [seen.fraction for seen in placements if seen and seen.fraction is not None]
        device = self.route.device
        if len(shares) < len(placements):
            self.observed_device = None
        elif not any(shares):
            self.observed_device = f"cpu, not {device}"
        else:
            part = "" if min(shares) == 1 else f" for {min(shares):.1%} of the work"
            self.observed_device = f"{device}{part}"


def case_on(route: ResolvedRoute) -> Case:
    return task_of(route).case(route)


def task_of(route: ResolvedRoute) -> Task:
    """Return the task that --task names, or else the first that recognises the route's model."""
    tasks, name = {task.name: task for task in installed_tasks()}, route.settings.task
    if name and name not in tasks:
        raise BadInput(f'There is no task "{name}". {suggest(name, tasks)}')
    return tasks[name] if name else next(it for it in tasks.values() if it.recognises(route))


@cache
def installed_tasks() -> list[Task]:
    return instantiate_all("edge_harness.tasks")
