"""The interface between the harness and one runtime.

Every command loads every backend, so a backend imports heavy modules only inside its methods.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

from ..config.settings import DEFAULT_MODEL, Settings
from ..models.checkpoint import Checkpoint
from ..models.files import ModelFiles
from ..models.model import Model
from ..planning.budget import Budget, Job, model_budget, with_overheads
from ..planning.plan import Plan
from ..routes.resolve import ResolvedRoute
from ..routes.route import ProviderSpec, Route
from ..sessions.session import Observable

if TYPE_CHECKING:
    from ..errors import Refusal
    from ..gate.signals.signal import Signal
    from ..sessions.graph import GraphSession
    from ..sessions.scorer import Scorer
    from ..sessions.text import TextEngine


class Backend(ABC):
    """A package registers a subclass in the entry-point group `edge_harness.backends`."""

    routes: Sequence[Route]
    priority = 100
    """The planner tries the routes of backends in this order, lowest first."""
    observes: frozenset[Observable] = frozenset()
    """What its sessions can show. This decides which criteria apply."""
    is_external = False
    """Whether the user has loaded the model, in a server at --url. Nothing is then planned."""
    default_model = DEFAULT_MODEL
    keeps_dtype = True
    """Whether `--dtype auto` on an accelerator means the checkpoint's own type."""
    may_cache_prefixes = True
    cpu_provider: ProviderSpec | None = None
    """The provider that runs the same model on the CPU, as a reference."""
    graph_family: str | None = None
    """The graph files that `graph_session` takes: "onnx" or "pt"."""

    @abstractmethod
    def resolve(self, spec: Route, settings: Settings, quick: bool) -> ResolvedRoute:
        """Find out whether the route can run on this host, and on which device."""

    def text_obstacle(self, route: ResolvedRoute) -> "Refusal | None":
        """Return why the route cannot generate text with its model, though it may run graphs."""
        return None

    def format_problem(self, route: ResolvedRoute, model: Model) -> tuple[str, str] | None:
        """Return a message and a remedy if the route does not take the model's format."""
        if isinstance(model.weights, Checkpoint):
            return None
        message = f"{model.files.name} is an ONNX export, which {route.name} does not take."
        return message, "Give the model's checkpoint as --model."

    def budget(self, job: Job) -> Budget:
        """Return the peak memory. A refused model gets a budget too, to show its size."""
        return with_overheads(job, model_budget(job), load_copy=job.weights.stored_bytes)

    def export_bytes(self, job: Job, files: ModelFiles) -> int | None:
        """Return the RAM that exporting the model will take, or None if no export is due."""
        return None

    @abstractmethod
    async def open_text(self, plan: Plan) -> "TextEngine":
        """Load the plan's model, or raise Refused."""

    def open_plain(self, plan: Plan, on_cpu: bool) -> AbstractAsyncContextManager["Scorer"]:
        """Load the same model without the engine. Needed if the backend observes LOADING."""
        raise NotImplementedError

    def may_need_its_device(self, plan: Plan) -> bool:
        """Return whether the model may have operators that the CPU provider cannot run."""
        return False

    def graph_session(self) -> "type[GraphSession]":
        """Return the class that runs a graph. Needed if the backend has a `graph_family`."""
        raise NotImplementedError

    def signals(self, settings: Settings) -> dict[str, Callable[[], "Signal"]]:
        """Return a factory for each of the gate's signals that this backend provides."""
        return {}
