"""Whether a route's runtime or exporter supports a model's architecture."""

from dataclasses import dataclass

from ..errors import Refusal, Refused
from ..models.model import Model, open_files
from ..routes.resolve import ResolvedRoute


@dataclass(frozen=True)
class Support:
    """A backend's answer about one architecture."""

    is_supported: bool | None
    """None if the backend cannot tell before the model loads."""
    message: str
    remedy: str = ""

    @property
    def refusal(self) -> Refusal | None:
        if self.is_supported is False:
            return Refusal("architecture_unsupported", self.message, self.remedy)
        return None


UNCHECKED = Support(None, "Support for the architecture is checked only when the model loads.")


def tokenizer_refusal(route: ResolvedRoute, model: Model) -> Refusal | None:
    """Return a refusal if the run would find no tokenizer. Parsing one would take too long."""
    other = route.settings.tokenizer
    if route.spec.backend.is_server and not other:
        return None
    try:
        files = open_files(other, needs_weights=False) if other else model.files
    except Refused as refused:
        return refused.refusals[-1]
    if files.has("tokenizer.json"):
        return None
    remedy = "Add that file, or set --tokenizer to a folder or hub id that has one."
    return Refusal("config_unreadable", f"{files.name} has no tokenizer.json.", remedy)
