"""The conditions of a run, which go into each of its records."""

import platform
import subprocess
import sys
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from typing import Any

import psutil

from ..config.secrets import scrub_command, scrub_labels
from ..machine.resources import processor_name
from .interpreters.interpreter import WORKER_VARIABLES
from .resolve import ResolvedRoute


def harness_version() -> str:
    return metadata.version("edge-harness")


def describe_environment(route: ResolvedRoute, worker: Mapping[str, str]) -> dict[str, Any]:
    """`worker` holds the versions that the route's worker reported, if one has started."""
    provider = route.spec.provider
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
        "interpreter": route.interpreter and route.interpreter.executable,
        "provider_options": provider and dict(provider.options),
        "power": _power_state(),
        "labels": scrub_labels(route.settings.label),
        "variables": {**WORKER_VARIABLES, **route.variables},
        "command": scrub_command(sys.argv),
        "git_commit": _output_of("git", "rev-parse", "HEAD"),
    }


def _power_state() -> dict[str, Any]:
    try:
        battery = psutil.sensors_battery()
    except (AttributeError, OSError):
        battery = None
    return {
        "plugged_in": battery and battery.power_plugged,
        "battery_percent": battery and battery.percent,
        "nvpmodel": _output_of("nvpmodel", "-q"),
    }


@cache
def _output_of(*command: str) -> str | None:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=10
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return " ".join(done.stdout.decode(errors="replace").split())
