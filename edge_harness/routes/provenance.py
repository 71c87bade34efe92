"""The conditions of a run, which go into each of its records."""

import platform
import sys
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from typing import Any

from ..config.secrets import scrub_command, scrub_labels
from ..machine.osfiles import Unreadable
from ..machine.resources import processor_name, read_battery
from ..machine.tools import output_of
from .interpreters.interpreter import WORKER_VARIABLES
from .resolve import ResolvedRoute


def harness_version() -> str:
    return metadata.version("edge-harness")


def describe_environment(route: ResolvedRoute, worker: Mapping[str, str]) -> dict[str, Any]:
    """Describe the run's environment. `worker` has the versions that a worker reported, if any."""
    provider = route.spec.provider
    plugged_in, battery_percent = read_battery()
    return {
        "versions": {
            "harness": harness_version(),
            "python": platform.python_version(),
            "os": platform.platform(),
            "runtime": dict(worker) or None,
            "provider": provider and provider.name,
            "provider_version": route.device.provider_version,
            "driver": route.device.driver,
        },
        "processor": processor_name(),
        "interpreter": route.executable,
        "provider_options": provider and dict(provider.options),
        "power": {
            "plugged_in": plugged_in,
            "battery_percent": battery_percent,
            "nvpmodel": _output_of("nvpmodel", "-q"),
        },
        "labels": scrub_labels(route.settings.label),
        "variables": {**WORKER_VARIABLES, **route.variables},
        "command": scrub_command(sys.argv),
        "git_commit": _output_of("git", "rev-parse", "HEAD"),
    }


@cache
def _output_of(*command: str) -> str | None:
    try:
        return " ".join(output_of(*command, timeout_s=10).decode(errors="replace").split())
    except Unreadable:
        return None
