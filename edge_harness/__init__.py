"""Acceptance tests and benchmarks for models on edge hardware.

This module exports the public API. The names load on first use, because pytest imports this
package on every run wherever it is installed.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import BadInput, HarnessError, Refused, Unverified, WorkerError

if TYPE_CHECKING:
    from .gate.gate import clean_window
    from .gate.window import DirtyWindow, NoWindow, Window
    from .sessions.graph import GraphSession
    from .sessions.placement import Placement
    from .sessions.stream import TokenEvent, TokenStream, Usage
    from .sessions.text import TextEngine, open_engine
    from .tasks.graph.place import open_graph

__all__ = [
    "BadInput",
    "DirtyWindow",
    "GraphSession",
    "HarnessError",
    "NoWindow",
    "Placement",
    "Refused",
    "TextEngine",
    "TokenEvent",
    "TokenStream",
    "Unverified",
    "Usage",
    "Window",
    "WorkerError",
    "clean_window",
    "open_engine",
    "open_graph",
]

_MODULE_OF = {
    "DirtyWindow": ".gate.window",
    "GraphSession": ".sessions.graph",
    "NoWindow": ".gate.window",
    "Placement": ".sessions.placement",
    "TextEngine": ".sessions.text",
    "TokenEvent": ".sessions.stream",
    "TokenStream": ".sessions.stream",
    "Usage": ".sessions.stream",
    "Window": ".gate.window",
    "clean_window": ".gate.gate",
    "open_engine": ".sessions.text",
    "open_graph": ".tasks.graph.place",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name], __name__), name)
