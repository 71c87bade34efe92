"""What every loaded model offers, whichever backend and task it belongs to."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from enum import Enum, auto
from typing import TYPE_CHECKING, Self

from ..errors import ExitStatus, WorkerError
from ..machine.osfiles import Unreadable
from ..routes.resolve import ResolvedRoute

if TYPE_CHECKING:
    from .placement import Placement


class Observable(Enum):
    """Something that a session can report. A criterion applies only if it gets all it needs."""

    LOADING = auto()
    """The harness plans and loads the model itself."""
    PLAIN_RUNTIME = auto()
    """The same model can also run without the engine's scheduler, for parity to compare."""
    PLACEMENT = auto()
    MEMORY = auto()
    TOKEN_IDS = auto()
    """Every token comes with its id, from the tokenizer in the model's own files."""
    TOKEN_TIMES = auto()
    """The backend timestamps each token as it is generated. Otherwise arrival times are used."""
    SLOTS = auto()
    """The backend counts slots and tokens exactly, and has no other client."""


class Session(ABC):
    """A loaded model. It belongs to the event loop that opened it."""

    route: ResolvedRoute
    versions: dict[str, str]
    placement: "Placement | None" = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def observes(self, what: Observable) -> bool:
        return what in self.route.spec.backend.observes_on(self.route)

    @property
    def runs_on_this_host(self) -> bool:
        return True

    def process_ids(self) -> set[int]:
        """Return the pids at the root of the backend's process tree, or raise Unreadable."""
        raise Unreadable("the session does not name its processes")

    @abstractmethod
    async def close(self) -> None:
        """Unload the model, or disconnect from a server that the harness did not start."""

    @asynccontextmanager
    async def _opening(self) -> AsyncIterator[AsyncExitStack]:
        """Undo what the block started if it fails.

        A worker error here exits as a refusal, because no test has run yet.
        """
        async with AsyncExitStack() as undo:
            try:
                yield undo
            except WorkerError as error:
                error.exit_status = ExitStatus.REFUSED
                raise
            undo.pop_all()
