"""What a worker offers: a class whose marked methods the controller can call.

Such a method has the name of a call's `op`. It takes one argument, annotated with the call's
class from wire/calls.py, and returns that call's reply.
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
    """Offer a slow operation. These run one at a time, on the main thread."""
    method.dispatch = "queued"  # type: ignore[attr-defined]
    return method


def immediate(method: Method) -> Method:
    """Offer a quick operation that is answered even while a slow one runs."""
    method.dispatch = "immediate"  # type: ignore[attr-defined]
    return method


class Service:
    packages: tuple[str, ...] = ()
    """The packages whose versions go into the hello."""

    def __init__(self, send: Send) -> None:
        self.send = send

    def versions(self) -> dict[str, str]:
        found = {name: _version_of(name) for name in self.packages}
        return {"python": platform.python_version(), "os": platform.platform(), **found}

    def report_progress(self) -> None:
        """Tell the controller that a long operation is moving, so that it keeps waiting."""
        self.send(Progress())

    @immediate
    def memory(self, _: GetPeaks) -> Peaks:
        device = max(self.device_peak_bytes() or 0, gpu_bytes_by_windows())
        return Peaks(peak_resident_bytes(), self.children_peak_bytes(), device or None)

    def children_peak_bytes(self) -> int:
        """Of the processes that the runtime started."""
        return 0

    def device_peak_bytes(self) -> int | None:
        """Of a GPU's own memory, where the runtime counts it."""
        return None

    def close(self) -> None:
        """Remove what the runtime would leave behind. The controller's guard bounds the wait."""


def _version_of(package: str) -> str:
    # Vendors publish one module under many package names, so its own attribute comes first.
    return str(getattr(sys.modules.get(package), "__version__", None) or metadata.version(package))
