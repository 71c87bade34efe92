"""The base class of services. The controller can call a service's marked methods.

A method is marked with @queued or @immediate, and is named after a call's `op`. The method takes
one argument, annotated with the call's class from wire/calls.py, and returns the reply.
"""

import platform
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Any, TypeVar

from .memory import gpu_bytes_by_windows, peak_resident_bytes
from .wire.calls import GetPeaks, Peaks
from .wire.messages import Progress, Send

Method = TypeVar("Method", bound=Callable[..., Any])


def queued(method: Method) -> Method:
    """Mark a slow operation. Slow operations run one at a time, on the main thread."""
    method.dispatch = "queued"  # type: ignore[attr-defined]
    return method


def immediate(method: Method) -> Method:
    """Mark a quick operation, which is answered even while a slow operation runs."""
    method.dispatch = "immediate"  # type: ignore[attr-defined]
    return method


class Service:
    packages: tuple[str, ...] = ()
    """The packages whose versions the worker reports in its Hello message."""

    def __init__(self, send: Send) -> None:
        self.send = send

    def versions(self) -> dict[str, str]:
        found = {name: _version_of(name) for name in self.packages}
        return {"python": platform.python_version(), "os": platform.platform(), **found}

    def report_progress(self) -> None:
        """Tell the controller that a long operation is making progress, to prevent a timeout."""
        self.send(Progress())

    @immediate
    def memory(self, _: GetPeaks) -> Peaks:
        device = max(self.device_peak_bytes() or 0, gpu_bytes_by_windows())
        return Peaks(peak_resident_bytes(), self.children_peak_bytes(), device or None)

    def children_peak_bytes(self) -> int:
        """Return the peak memory of the processes that the runtime started."""
        return 0

    def device_peak_bytes(self) -> int | None:
        """Return the peak GPU memory, or None if the runtime does not measure it."""
        return None

    def close(self) -> None:
        """Release the runtime's resources. The guard kills the worker if this takes too long."""


def _version_of(package: str) -> str:
    # Vendors publish one module under many package names, so prefer the module's `__version__`.
    return str(getattr(sys.modules.get(package), "__version__", None) or metadata.version(package))
