"""Ask llama-server for its version and its devices, and choose the route's device."""

import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field

from ...config.settings import Settings
from ...machine.devices.survey import Survey, survey
from ...routes.resolve import ResolvedRoute, with_device
from ...routes.route import MIB, Route
from ...worker.wire.device import Device
from .program import ProgramMissing, environment, find_program, how_to_replace, require_system

_VERSION = re.compile(r"^version: (\S+ \(.{1,60}\))", re.MULTILINE)
_EMULATORS = re.compile(r"llvmpipe|swiftshader|basic render", re.IGNORECASE)
_SHOW_EMULATOR = {"GGML_VK_VISIBLE_DEVICES": "0"}  # llama.cpp hides a software adapter by default.
_SAME_SIZE = 0.15


@dataclass(frozen=True, kw_only=True)
class LlamaRoute(ResolvedRoute):
    """A route whose llama-server runs."""

    program: str
    build: str
    listed: tuple[Device, ...]
    extra_variables: Mapping[str, str] = field(default_factory=dict)

    @property
    def executable(self) -> str:
        return self.program

    @property
    def versions(self) -> dict[str, str]:
        return {"llamacpp": self.build}

    @property
    def variables(self) -> dict[str, str]:
        return {**super().variables, **self.extra_variables}

    @property
    def gpu(self) -> str | None:
        """llama.cpp's name for the chosen GPU, such as CUDA0."""
        assert self.spec.provider
        return None if self.device.kind == "cpu" else f"{self.spec.provider.name}{self.device.id}"


def resolve_program(spec: Route, settings: Settings) -> ResolvedRoute:
    assert spec.provider
    kind = (settings.device or next(iter(spec.devices))).partition(":")[0]
    route = ResolvedRoute(spec, settings, Device(kind))
    try:
        require_system(spec)
        program = find_program(spec)
        if not (version := _VERSION.search(_ask(route, program, "--version"))):
            raise ProgramMissing(f"{program} is not llama-server.", how_to_replace(spec))
        gpus = [] if "cpu" in spec.devices else _list_gpus(route, program, {})
        extra: dict[str, str] = {}
        if not gpus and settings.allow_emulated and spec.provider.name == "Vulkan":
            gpus = _list_gpus(route, program, extra := _SHOW_EMULATOR)
    except ProgramMissing as missing:
        return route.missing(*missing.args)
    listed = (*gpus, Device("cpu"))
    route = LlamaRoute(
        spec, settings, route.device,
        program=program, build=version[1], listed=listed, extra_variables=extra,
    )  # fmt: skip
    if gpus or "cpu" in spec.devices:
        return with_device(route, list(listed))
    message = f"{program} lists no {spec.provider.name} device, so it would run on the CPU."
    remedy = (
        f"Install the GPU's driver. If the build lacks {spec.provider.name}: {how_to_replace(spec)}"
    )
    if spec.provider.name == "Vulkan" and not settings.allow_emulated:
        remedy += " A software adapter needs --allow-emulated."
    return route.missing(message, remedy, "device_unreachable")


def _ask(
    route: ResolvedRoute, program: str, option: str, extra: Mapping[str, str] | None = None
) -> str:
    """Return what the program prints for one option, whatever its exit status."""
    try:
        done = subprocess.run(
            [program, option],
            env=environment({**route.variables, **(extra or {})}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=route.settings.start_timeout,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ProgramMissing(
            f"{program} does not run ({error}).", how_to_replace(route.spec)
        ) from None
    output = done.stdout.decode(errors="replace")
    if done.returncode and not extra:
        cause = "".join(output.strip().splitlines()[-1:]) or f"exit status {done.returncode}"
        raise ProgramMissing(f"{program} does not run ({cause:.300}).", how_to_replace(route.spec))
    return output


def _list_gpus(route: ResolvedRoute, program: str, extra: Mapping[str, str]) -> list[Device]:
    assert route.spec.provider
    line = rf"^ +{route.spec.provider.name}(\d+): (.+) \((\d+) MiB, \d+ MiB free\)"
    found = re.findall(line, _ask(route, program, "--list-devices", extra), re.MULTILINE)
    host = survey() if found else Survey((), ())
    return [
        Device(
            _kind(route.spec, name, int(size) * MIB, host),
            number,
            name,
            bool(_EMULATORS.search(name)),
        )
        for number, name, size in found
    ]


def _kind(spec: Route, name: str, total_bytes: int, host: Survey) -> str:
    """Tell a discrete GPU from an integrated one, which llama.cpp's list does not."""
    gpus = [it for it in host.devices if it.kind in spec.devices and it.suits(spec.vendor)]
    gpus = [it for it in gpus if it.name == name] or [
        it for it in gpus if it.vendor and it.vendor.lower() in name.lower()
    ]
    if len(kinds := {it.kind for it in gpus}) == 1:
        return kinds.pop()
    sizes = (pool.total_bytes or 0 for pool in host.vram)
    has_own_memory = any(abs(size - total_bytes) <= _SAME_SIZE * size for size in sizes)
    return "gpu_discrete" if has_own_memory or (spec.vendor and not gpus) else "gpu_integrated"
