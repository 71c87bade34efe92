"""Find out whether a route can run on this host and on which device, or why it cannot."""

import os
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from ..config.settings import Settings
from ..errors import Refusal, Refused
from ..machine import laptop
from ..machine.hardware import NVIDIA
from ..worker.wire.device import Device, ProviderChoice
from .interpreters.inspections import inspect
from .interpreters.interpreter import WORKER_SCRIPT, Interpreter
from .interpreters.locate import interpreter_problem, locate, system_problem, vendor_interpreters
from .route import EXPORTER, REFERENCE, Route
from .setup import built_interpreter
from .table import Config

# The value is "-1" because Windows drops a variable whose value is empty.
_NO_GPUS = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}


@dataclass(frozen=True)
class ResolvedRoute:
    """A route on this host: either ready to start workers, or unavailable with a reason."""

    spec: Route = field(repr=False)
    settings: Settings = field(repr=False)
    device: Device
    """The chosen device. For an unavailable route, only the kind is set."""
    interpreter: Interpreter | None = None
    worker_script: Path = WORKER_SCRIPT
    refusal: Refusal | None = None
    tried_interpreters: tuple[Interpreter, ...] = field(default=(), repr=False, compare=False)

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def available(self) -> bool:
        return self.refusal is None

    @property
    def emulated(self) -> bool:
        return self.device.emulated

    @property
    def reason(self) -> str | None:
        return f"{self.refusal.message} {self.refusal.remedy}" if self.refusal else None

    @property
    def executable(self) -> str | None:
        """The interpreter, or the runtime's own program, that the route starts."""
        return self.interpreter.executable if self.interpreter else None

    @property
    def python(self) -> Interpreter:
        """The route's interpreter. Raises Refused if the route is unavailable or has no worker."""
        if self.refusal:
            raise Refused(self.refusal)
        if not self.interpreter:
            remedy = "Choose another --route."
            raise Refused(
                self.refusing("route_unavailable", "this route only generates text.", remedy)
            )
        return self.interpreter

    @property
    def variables(self) -> dict[str, str]:
        """The workers' environment variables.

        NVIDIA routes need no GPU hidden, because they open only the device in the plan.
        """
        masks_a_gpu = any(kind.startswith("gpu") for kind in self.settings.mask)
        hidden = _NO_GPUS if masks_a_gpu and self.spec.vendor != NVIDIA else {}
        return {**self.spec.variables, **hidden}

    @property
    def uses_cpu_provider(self) -> bool:
        provider, cpu = self.spec.provider, self.spec.backend.cpu_provider
        return bool(provider and cpu and provider.name == cpu.name)

    @property
    def needs_static_shapes(self) -> bool:
        return self.device.kind == "npu"

    @property
    def versions(self) -> dict[str, str]:
        """The runtime's versions, if they are known before a model is loaded."""
        return {}

    @property
    def float32_runs_as(self) -> str:
        is_accelerator = self.device.kind != "cpu" and not self.emulated
        provider = self.spec.provider
        return provider.float32_runs_as if provider and is_accelerator else "fp32"

    @property
    def probe_format(self) -> str | None:
        """The format of the probe for the chosen device. None if the device needs no probe."""
        provider = self.spec.provider
        if provider and provider.float_compiler_option in provider.options:
            return "fp32"
        return self.spec.devices[self.device.kind]

    def as_reference(self, on_cpu: bool) -> Self:
        """Return this route with the built-in worker, since a custom worker is under test."""
        route = replace(self, worker_script=WORKER_SCRIPT)
        if on_cpu:
            spec = replace(self.spec, provider=self.spec.backend.cpu_provider)
            return replace(route, spec=spec, device=Device("cpu"))
        return route

    def provider_for_worker(self, cache: Path | None = None) -> ProviderChoice:
        assert self.spec.provider
        name, options = self.spec.provider.name, dict(self.spec.provider.options)
        folder = self.python.folder_named(self.settings.provider_dir)
        compiled = self.python.path_to(cache) if cache else None
        return ProviderChoice(name, options, folder, self.device, compiled)

    def refusing(self, code: str, message: str, remedy: str) -> Refusal:
        return Refusal(code, f"{self.name}: {message}", remedy, self.device.kind)

    def missing(self, message: str, remedy: str, code: str = "route_unavailable") -> Self:
        return replace(self, refusal=self.refusing(code, message, remedy))


def resolve_named(config: Config, name: str) -> ResolvedRoute:
    return resolve(config.routes[name], config.route_settings[name])


def resolve_helper(spec: Route, settings: Settings, quick: bool = False) -> ResolvedRoute:
    """Resolve the exporter or the reference. Both run on the CPU, whatever device is tested."""
    if laptop.is_attached() and spec in (EXPORTER, REFERENCE):
        # The laptop runs these two. This host's interpreter only spells the paths.
        refusal = laptop.ask("helper_refusal", name=spec.name)
        route = ResolvedRoute(spec, settings, Device("cpu"), Interpreter(sys.executable))
        return replace(route, refusal=refusal and Refusal(**refusal))
    return resolve_worker(spec, replace(settings, device=None, prefer=None, mask=()), quick)


def resolve(spec: Route, settings: Settings, quick: bool = False) -> ResolvedRoute:
    """Resolve a route on this host. With `quick`, a valid cached inspection is reused."""
    return spec.backend.resolve(spec, settings, quick)


def resolve_worker(spec: Route, settings: Settings, quick: bool) -> ResolvedRoute:
    """Find an interpreter that has the route's runtime, and a device that the runtime sees."""
    variable = spec.variable("WORKER")
    script = Path(os.environ.get(variable) or WORKER_SCRIPT).absolute()
    kind = (settings.device or next(iter(spec.devices))).partition(":")[0]
    route = ResolvedRoute(spec, settings, Device(kind), worker_script=script)
    if problem := system_problem(spec):
        return route.missing(*problem)
    if not os.path.isfile(script):
        remedy = f"Correct or unset {variable}."
        return route.missing(f"there is no worker script at {script}.", remedy)
    route, devices = _with_interpreter(route, quick)
    return with_device(route, devices) if route.available else route


def _with_interpreter(route: ResolvedRoute, quick: bool) -> tuple[ResolvedRoute, list[Device]]:
    spec, settings, variable = route.spec, route.settings, route.spec.variable("PYTHON")
    # Never fall back from a named interpreter: the results would be attributed to the wrong one.
    named = os.environ.get(variable) or spec.python
    built = built_interpreter(spec)
    own = [sys.executable, laptop.board_python() if spec.owner else None]
    tried = []
    # The vendor's interpreter comes first, because only the vendor's builds have every feature.
    for candidate in filter(None, [named] if named else [*vendor_interpreters(spec), built, *own]):
        interpreter = Interpreter(locate(candidate))
        route = replace(route, tried_interpreters=(*route.tried_interpreters, interpreter))
        if not (problem := interpreter_problem(interpreter, spec)):
            answer = inspect(interpreter, spec, settings, quick)
            if answer.devices:
                return replace(route, interpreter=interpreter), answer.devices
            problem = answer.problem
        tried.append(f"{candidate}: {problem}")

    also = f" The route also needs {spec.beyond_setup}." if spec.beyond_setup else ""
    if named:
        source = variable if os.environ.get(variable) else '"python" in the host profile'
        message, remedy = f"its interpreter is not usable ({tried[0]}).", f"Correct {source}.{also}"
    else:
        message = f"no interpreter found (tried {'; '.join(tried)})."
        remedy = f'Run "edge-harness setup {spec.name}" or set {variable}.{also}'
        if built and spec.beyond_setup:
            remedy = f"The route is set up, but needs {spec.beyond_setup}."
        elif spec.beyond_setup and not spec.requirements:
            remedy = f"The route needs {spec.beyond_setup}. Set {variable} to its interpreter."
        elif not spec.requirements:
            remedy = f"Install edge-harness's {spec.name} extra, or set {variable}."
    return route.missing(message, remedy), []


def with_device(route: ResolvedRoute, found: list[Device]) -> ResolvedRoute:
    """Return the route on the best of the devices that its runtime found, or as unavailable."""
    settings, kinds = route.settings, list(route.spec.devices)
    devices = [device for device in found if device.kind in kinds]
    preferred = _matching(devices, settings.prefer)
    usable = sorted(
        _matching(devices, settings.device) if settings.device else devices,
        key=lambda it: (
            it.kind in settings.mask,
            it.emulated,
            it not in preferred,
            kinds.index(it.kind),
        ),
    )
    if not usable:
        listed = ", ".join(map(str, found))
        return route.missing(
            f"the runtime finds no {settings.device or ' or '.join(kinds)}, only {listed}.",
            "Choose another --device or --route, or install that device's driver.",
            code="device_unreachable",
        )
    route = replace(route, device=usable[0])
    if route.emulated and not settings.allow_emulated:
        return route.missing(
            "its provider finds only an emulator or a software adapter.",
            "Install the device's driver, or pass --allow-emulated.",
            code="emulated_device",
        )
    return route


def _matching(devices: list[Device], wanted: str | None) -> list[Device]:
    kind, _, number = (wanted or "").partition(":")
    of_kind = [device for device in devices if device.kind == kind]
    return of_kind[int(number) : int(number) + 1] if number else of_kind


def masked(route: ResolvedRoute) -> Refusal | None:
    """Return a refusal if --mask excludes the route's device."""
    kind = route.device.kind
    if kind not in route.settings.mask:
        return None
    remedy = f"Remove {kind} from --mask, or choose another --route."
    return route.refusing("no_runnable_device", f"it runs on {kind}, which is masked.", remedy)
