"""One folder for each runtime. The names here are the interface for adding a backend."""

from ..routes.route import ProviderSpec, Route
from .backend import Backend
from .worker_backend import WorkerBackend

__all__ = ["Backend", "ProviderSpec", "Route", "WorkerBackend"]
