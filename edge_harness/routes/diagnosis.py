"""The steps with which `doctor` checks a route's installation, from the driver to the device."""

import os
import platform
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from ..machine.devices.survey import Survey
from ..machine.hardware import KIND_NAMES
from .interpreters.answer import NoAnswer
from .interpreters.description import describe
from .interpreters.interpreter import Interpreter
from .interpreters.locate import interpreter_problem, system_problem
from .resolve import ResolvedRoute, masked
from .setup import built_interpreter, driver_problem

_OLDEST_PYTHON = (3, 10)

Status = Literal["passed", "failed", "unverified", "not applicable", "not run"]


@dataclass(frozen=True)
class Finding:
    """The result of one step."""

    step: str
    status: Status
    detail: str = ""
    remedy: str | None = None
    facts: Mapping[str, object] = field(default_factory=dict)
    """More details for a bug report."""


def until_failure(findings: Iterable[Finding]) -> Iterator[Finding]:
    for finding in findings:
        yield finding
        if finding.status == "failed":
            return


def check_worker_install(route: ResolvedRoute, host: Survey) -> Iterator[Finding]:
    """Yield the findings from the driver to the device. Stop reading at the first failure."""
    yield _check_driver(route, host)
    # If no interpreter works, the preferred one shows what the user has to fix.
    python = route.interpreter or next(iter(route.tried_interpreters), None)
    yield from _check_python(route, python) if python else [failed_step("interpreter", route)]
    yield check_device(route)


def check_device(route: ResolvedRoute) -> Finding:
    if route.refusal or masked(route):
        return failed_step("device", route)
    device = route.device
    facts = {**vars(device), "versions": route.versions}
    return Finding("device", "passed", f"{device}{', emulated' * device.emulated}", facts=facts)


def failed_step(step: str, route: ResolvedRoute) -> Finding:
    refusal = route.refusal or masked(route)
    assert refusal
    return Finding(step, "failed", refusal.message.removeprefix(f"{route.name}: "), refusal.remedy)


def _check_driver(route: ResolvedRoute, host: Survey) -> Finding:
    spec, settings = route.spec, route.settings
    if problem := system_problem(spec):
        return Finding("driver", "failed", *problem)
    kinds = [route.device.kind] if route.available or settings.device else list(spec.devices)
    if "cpu" in kinds or (route.available and route.emulated):
        return Finding("driver", "not applicable", "the route can run on the CPU")
    devices = [it for kind in kinds for it in host.of_kind(kind) if it.suits(spec.vendor)]
    wanted = " or ".join(KIND_NAMES.get(kind, kind) for kind in kinds)
    wanted += f" from {spec.vendor}" if spec.vendor else ""
    if not (device := min(devices, key=lambda it: bool(it.problem), default=None)):
        # The harness cannot list every system's devices, so the runtime's list decides.
        if route.available or settings.allow_emulated or platform.system() == "Darwin":
            return Finding("driver", "unverified", f"the system lists no {wanted}")
        remedy = "If the host has one, install its driver. Otherwise choose another --route."
        return Finding("driver", "failed", f"the system lists no {wanted}.", remedy)
    if device.problem and not route.available:
        return Finding("driver", "failed", f"{device.name} is not usable.", device.problem)
    # A user's own build may be for an older driver than the wheels that `setup` installs.
    tried = [it.executable for it in route.tried_interpreters]
    is_own = route.interpreter or spec.python or os.environ.get(spec.variable("PYTHON"))
    uses_wheels = not is_own or tried[-1:] == [built_interpreter(spec)]
    if uses_wheels and (problem := driver_problem(spec, device.driver)):
        return Finding("driver", "failed", *problem)
    return Finding("driver", "passed", f"{device.name}, driver {device.driver or 'loaded'}")


def _check_python(route: ResolvedRoute, python: Interpreter) -> Iterator[Finding]:
    spec, timeout_s, name = route.spec, route.settings.start_timeout, python.executable
    reinstall = f'Run "edge-harness setup {spec.name} --python PYTHON" to build a new environment'
    remedy = f"{reinstall}, or set {spec.variable('PYTHON')} to another interpreter."
    remedy = route.refusal.remedy if route.refusal and not route.interpreter else remedy
    try:
        if problem := interpreter_problem(python, spec):
            raise NoAnswer(problem)
        found = describe(python, route.variables, timeout_s)
        if found.version < _OLDEST_PYTHON:
            raise NoAnswer(f"it is Python {found.python}, and a worker needs 3.10 or later")
    except NoAnswer as error:
        yield Finding("interpreter", "failed", f"{name}: {error}.", remedy)
        return
    yield Finding("interpreter", "passed", f"{name} ({found})", facts={"packages": found.packages})

    try:
        problem = describe(python, route.variables, timeout_s, spec.modules).import_problem
    except NoAnswer as error:
        problem = f"cannot import {', '.join(spec.modules)}: {error}"
    if problem:
        yield Finding("runtime", "failed", f"{problem}.", remedy)
        return
    yield Finding("runtime", "passed", f"imported {', '.join(spec.modules)}")

    answer = python.inspect(spec, route.settings.provider_dir, timeout_s)
    if not answer.devices:
        yield Finding("provider", "failed", f"{answer.problem}.", remedy)
        return
    provider = spec.provider.name if spec.provider else spec.name
    yield Finding("provider", "passed", f"{provider} lists {', '.join(map(str, answer.devices))}")
