"""The interface between the harness and one runtime.

Every command loads every backend, so a backend imports heavy modules only inside its methods.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from ..config.settings import DEFAULT_MODEL, Settings
from ..models.checkpoint import Checkpoint
from ..models.files import ModelFiles
from ..models.gguf.names import is_gguf
from ..models.gguf.weights import GgufWeights
from ..models.model import Model
from ..planning.budget import Budget, Job, model_budget, with_overheads
from ..planning.plan import Plan
from ..planning.support import UNCHECKED, Support
from ..routes.diagnosis import Finding, check_device
from ..routes.resolve import ResolvedRoute
from ..routes.route import ProviderSpec, Route
from ..routes.setup import build_environment
from ..sessions.session import Observable

if TYPE_CHECKING:
    from ..errors import Refusal
    from ..gate.signals.signal import Signal
    from ..machine.devices.survey import Survey
    from ..sessions.cuts import CutSession
    from ..sessions.graph import GraphSession
    from ..sessions.scorer import Scorer
    from ..sessions.steps import ProgramSession
    from ..sessions.text import TextEngine
    from .samples import SampleGraph, SampleText


class Backend(ABC):
    """The base class of backends.

    Register a subclass in the entry-point group `edge_harness.backends`.
    """

    routes: Sequence[Route]
    priority = 100
    """The order in which the planner tries the backends' routes, lowest first."""
    observes: frozenset[Observable] = frozenset()
    """What this backend's sessions can report, which decides the criteria that apply."""
    is_external = False
    """Whether the user runs the model in a server at --url, so the harness plans no memory."""
    is_server = False
    """Whether sessions talk to a server, which tokenizes and applies the chat template itself."""
    ignored_settings: frozenset[str] = frozenset()
    """The settings that have no effect on this backend. The user is warned about each one given."""
    default_model = DEFAULT_MODEL
    keeps_dtype = True
    """Whether `--dtype auto` on an accelerator means the checkpoint's own type."""
    may_cache_prefixes = True
    batches_requests = True
    """Whether requests share steps or cached prefixes, so that one changes another's rounding."""
    pauses_streams = False
    """Whether the runtime stops generating while a stream's consumer is behind."""
    cpu_provider: ProviderSpec | None = None
    """The provider that runs the same model on the CPU, as a reference."""
    graph_family: str | None = None
    """The graph format that `graph_session` accepts: "onnx" or "pt"."""

    @abstractmethod
    def resolve(self, spec: Route, settings: Settings, quick: bool) -> ResolvedRoute:
        """Find out whether the route can run on this host, and on which device."""

    def observes_on(self, route: ResolvedRoute) -> frozenset[Observable]:
        """Return what a session on this route can report, if that depends on the route."""
        return self.observes

    def is_for(self, model: str) -> bool:
        """Return whether to try the backend's routes for this --model when no route is named."""
        return not is_gguf(model)

    def set_up(self, spec: Route, python: str | None) -> str:
        """Install the route's runtime, and return the path of its interpreter or program."""
        return build_environment(spec, python)

    def check_install(self, route: ResolvedRoute, host: "Survey") -> Iterable[Finding]:
        """Return the results of `doctor`'s steps before `model`, in order. Steps are optional."""
        return [check_device(route)]

    def write_sample(self, route: ResolvedRoute, folder: Path) -> "SampleGraph | SampleText":
        """Return the model that `doctor` runs. A tiny model's files go into `folder`."""
        from .samples import SampleText

        return SampleText(route.settings.model, "The capital of France is")

    def text_refusal(self, route: ResolvedRoute) -> "Refusal | None":
        """Return a refusal if the route cannot generate text. The route may still run graphs."""
        return None

    def format_problem(self, route: ResolvedRoute, model: Model) -> tuple[str, str] | None:
        """Return a message and a remedy if the route does not support the model's format."""
        if isinstance(model.weights, Checkpoint):
            return None
        if isinstance(model.weights, GgufWeights):
            message = f"{model.files.name} is a GGUF model, which {route.name} cannot load."
            return message, "Choose a llama.cpp route, such as --route llamacpp-cpu."
        message = f"{model.files.name} is an ONNX export, which {route.name} cannot load."
        return message, "Give the model's checkpoint as --model."

    def checkpoint_support(self, route: ResolvedRoute, checkpoint: Checkpoint) -> Support:
        """Return whether the runtime or its exporter supports the checkpoint's architecture."""
        return UNCHECKED

    def budget(self, job: Job) -> Budget:
        """Return the job's memory budget. A refused model also gets a budget, to show its size."""
        return with_overheads(job, model_budget(job), load_copy=job.weights.stored_bytes)

    def export_bytes(self, job: Job, files: ModelFiles) -> int | None:
        """Return the RAM needed to export the model, or None if no export is needed."""
        return None

    @abstractmethod
    async def open_text(self, plan: Plan) -> "TextEngine":
        """Load the plan's model, or raise Refused."""

    def open_plain(self, plan: Plan, on_cpu: bool) -> AbstractAsyncContextManager["Scorer"]:
        """Load the model in the plain runtime. Required if the backend observes PLAIN_RUNTIME."""
        raise NotImplementedError

    def may_need_its_device(self, plan: Plan) -> bool:
        """Return whether the model may have operators that the CPU provider cannot run."""
        return False

    def graph_session(self) -> "type[GraphSession]":
        """Return the class that runs a graph. Required if the backend has a `graph_family`."""
        raise NotImplementedError

    def cut_session(self) -> "type[CutSession] | None":
        """Return the class that runs parts of an ONNX graph for `diagnose`, if any."""
        return None

    def program_session(self) -> "type[ProgramSession] | None":
        """Return the class that runs the tasks for pictures, embeddings and audio, if any."""
        return None

    def signals(self, settings: Settings) -> dict[str, Callable[[], "Signal"]]:
        """Return a factory for each of the gate's signals that this backend provides."""
        return {}
