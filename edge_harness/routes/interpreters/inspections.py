"""Interpreters' answers, kept on disk so that a plan need not wait for a runtime to load."""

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

_KEPT_FOR_S = 24 * 3600
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH", "PATH", "PYTHONPATH")
_PACKAGES = ("../lib*/python*/*-packages", "../Lib/site-packages", "Lib/site-packages")


def inspect(python: Interpreter, spec: Route, settings: Settings, quick: bool) -> Inspection:
    """With `quick`, an earlier answer serves while the interpreter's packages are unchanged."""
    if quick and spec.provider and spec.provider.is_always_present:
        spec = replace(spec, provider=None)  # There is always a CPU, so the package says enough.
    note = _note_of(python, spec, settings)
    with contextlib.suppress(OSError, ValueError):
        if quick and time.time() - note.stat().st_mtime < _KEPT_FOR_S:
            kept = msgspec.json.decode(note.read_bytes(), type=Inspection)
            if kept.devices or kept.problem:
                return kept
    answer = python.inspect(spec, settings.provider_dir, settings.start_timeout)
    with contextlib.suppress(OSError):
        note.unlink(missing_ok=True)
        if answer.devices or (quick and not answer.timed_out):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_bytes(msgspec.json.encode(answer))
    return answer


def installed(python: Interpreter, pattern: str = "") -> list[Path]:
    """The interpreter's folders of packages, or what matches in them."""
    folder = Path(python.executable).parent
    return [path for each in _PACKAGES for path in folder.glob(f"{each}/{pattern}".rstrip("/"))]


def _note_of(python: Interpreter, spec: Route, settings: Settings) -> Path:
    # Installing or removing a package changes the time of the folder that holds it.
    changed = [folder.stat().st_mtime_ns for folder in installed(python)]
    asked = (spec.modules, spec.provider, spec.variables, settings.provider_dir)
    key = repr((python.executable, changed, asked, [os.environ.get(it) for it in _VARIABLES]))
    return cache_folder() / "inspections" / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"
