"""A disk cache of interpreter inspections, so that planning need not load a runtime."""

import contextlib
import hashlib
import os
import time
from dataclasses import replace
from pathlib import Path

import msgspec

from ...config.cache import cache_folder
from ...config.settings import Settings
from ...worker.wire.device import Inspection
from ..route import Route
from .interpreter import Interpreter

_MAX_AGE_S = 24 * 3600
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH", "PATH", "PYTHONPATH")
_PACKAGES = ("../lib*/python*/*-packages", "../Lib/site-packages", "Lib/site-packages")


def inspect(python: Interpreter, spec: Route, settings: Settings, quick: bool) -> Inspection:
    """Inspect the interpreter. With `quick`, reuse a cached result if no package has changed."""
    if quick and spec.provider and spec.provider.is_always_present:
        spec = replace(spec, provider=None)  # A CPU always exists, so check only the packages.
    cache_file = _cache_path(python, spec, settings)
    with contextlib.suppress(OSError, ValueError):
        if quick and time.time() - cache_file.stat().st_mtime < _MAX_AGE_S:
            cached = msgspec.json.decode(cache_file.read_bytes(), type=Inspection)
            if cached.devices or cached.problem:
                return cached
    answer = python.inspect(spec, settings.provider_dir, settings.start_timeout)
    with contextlib.suppress(OSError):
        cache_file.unlink(missing_ok=True)
        if answer.devices or (quick and not answer.timed_out):
            cache_file.parent.mkdir(parents=True, exist_ok=True)
            cache_file.write_bytes(msgspec.json.encode(answer))
    return answer


def installed(python: Interpreter, pattern: str = "") -> list[Path]:
    """Return the interpreter's site-packages folders, or the paths in them that match `pattern`."""
    folder = Path(python.executable).parent
    return [path for each in _PACKAGES for path in folder.glob(f"{each}/{pattern}".rstrip("/"))]


def _cache_path(python: Interpreter, spec: Route, settings: Settings) -> Path:
    # Installing or removing a package changes the modification time of its parent folder.
    changed = [folder.stat().st_mtime_ns for folder in installed(python)]
    asked = (spec.modules, spec.provider, spec.variables, settings.provider_dir)
    key = repr((python.executable, changed, asked, [os.environ.get(it) for it in _VARIABLES]))
    return cache_folder() / "inspections" / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"
