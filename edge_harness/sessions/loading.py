"""How to load a plan's model in a worker, for both the engine and the plain runtime."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..models.model import Model
from ..planning.budget import Budget
from ..worker.wire.calls import LoadText

if TYPE_CHECKING:
    from .placement import Placement


@dataclass(frozen=True)
class Loading:
    services: tuple[str, str]
    """The worker services of the engine and of the plain runtime."""
    call: LoadText[Any]
    measure: Callable[[Any], "Placement"]
    """A function that computes the placement from the call's reply, the warm-up's evidence."""
    preallocates_cache: bool = False
    plain_budget: Budget | None = None
    """The plain runtime's budget, if it differs from the plan's."""
    export: Model | None = None
    """The export that the worker loads in place of the plan's checkpoint."""
