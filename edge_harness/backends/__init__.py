"""The backends, in one folder per runtime, and the names needed to write a new backend."""

from ..models.model import Model
from ..routes.resolve import ResolvedRoute
from ..routes.route import ProviderSpec, Route
from .backend import Backend
from .worker_backend import WorkerBackend

__all__ = ["Backend", "Model", "ProviderSpec", "ResolvedRoute", "Route", "WorkerBackend"]
