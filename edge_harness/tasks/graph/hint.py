"""The `diagnose` command that a failed check tells the user to run."""

import os
import shlex
import shutil
import subprocess
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from ...config.cache import cache_folder
from ...config.settings import Settings, dashed
from ...models.graphs.inputs import write_npz
from ...routes.resolve import ResolvedRoute
from ...worker.wire.tensors import Tensors

# With other values of these, `diagnose` could refuse the device, or not meet the fault.
_REPEATED_SETTINGS = ("min_placement", "threads", "start_timeout", "load_timeout", "call_timeout")


def diagnose_command(
    route: ResolvedRoute,
    graph: Path,
    inputs: Path | None,
    reference: Path | None = None,
    dims: Mapping[str, int] | None = None,
) -> str:
    """Return the command that diagnoses the graph on this route's device, quoted for a shell."""
    settings = route.settings
    device = settings.device or (route.device.kind if len(route.spec.devices) > 1 else None)
    if not settings.device and (settings.prefer or "").startswith(route.device.kind):
        device = settings.prefer
    options = {
        "--route": route.name,
        "--device": device,
        "--host-profile": settings.host_profile,
        "--provider-dir": settings.provider_dir,
        "--inputs": inputs,
        "--reference": reference,
    }
    words = ["edge-harness", "diagnose", _as_operand(graph)]
    for flag, value in options.items():
        words += [flag, _as_operand(value)] if value else []
    for name in _REPEATED_SETTINGS:
        if (number := getattr(settings, name)) != getattr(Settings(), name):
            words += [f"--{dashed(name)}", f"{number:g}"]
    for name, size in {} if inputs else (dims or {}).items():
        words += ["--dim", f"{name}={size}"]
    words += ["--allow-emulated"] if route.emulated else []
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _as_operand(value: str | Path) -> str:
    return f"./{value}" if str(value).startswith("-") else str(value)


def save_samples(route: ResolvedRoute, graph: Path, samples: Iterable[Tensors]) -> Path:
    """Keep the graph's inputs in the cache, in place of an earlier run's, and return the folder."""
    key = zlib.crc32(os.fsencode(f"{route.name} {graph.absolute()}"))
    folder = cache_folder() / "diagnose" / f"{graph.stem}-{key:08x}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    for number, inputs in enumerate(samples, 1):
        write_npz(folder / f"sample-{number}.npz", inputs)
    return folder
