"""Import a service or a device lister, either built in or from another package."""

import importlib.util
import sys
from pathlib import Path
from typing import Any


def import_named(reference: str) -> Any:
    """Import and return `/path/file.py:name`, or `module:name` for a module in runtimes/."""
    source, _, name = reference.rpartition(":")
    if not source.endswith(".py"):
        return getattr(importlib.import_module(f".runtimes.{source}", __package__), name)
    # The file imports `edge_worker`, but a custom worker script gives this package another name.
    sys.modules.setdefault("edge_worker", sys.modules[__package__])
    spec: Any = importlib.util.spec_from_file_location(f"edge_backend_{Path(source).stem}", source)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, name)
