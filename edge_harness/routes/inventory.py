"""The report of the `devices` command: the devices, their routes, and the memory pools."""

import itertools
import platform
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from ..config.textfile import read_text
from ..errors import BadInput
from ..machine import windows
from ..machine.devices.survey import Survey, read_pool, survey
from ..machine.hardware import HOST_RAM, KIND_NAMES, WINDOWS_RAM, HostDevice, Pool
from .resolve import ResolvedRoute, resolve
from .table import Config

_MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class ListedDevice(HostDevice):
    runnable: bool = False
    reason: str | None = None
    routes: tuple[str, ...] | None = None
    """The routes that can use the device now. None, in a hand-written file, allows any route."""
    missing_routes: dict[str, str] = field(default_factory=dict)
    """The routes that support the device but cannot use it now, each with the reason."""
    emulated: bool = False


@dataclass(frozen=True)
class Inventory:
    devices: tuple[ListedDevice, ...]
    pools: tuple[Pool, ...]
    absent: tuple[str, ...] = ()
    """The device kinds that the host does not have."""
    windows_routes: tuple[str, ...] = ()
    """Under WSL, the routes whose workers run on Windows and take its RAM."""
    runtime: Any = None


def take_inventory(config: Config) -> Inventory:
    from .provenance import harness_version

    with ThreadPoolExecutor() as pool:
        surveying = pool.submit(survey, all_npus=True)
        per_route = pool.map(lambda name: _attempts(config, name), config.routes)
        attempts = list(itertools.chain.from_iterable(per_route))
    host = surveying.result()
    devices = [_listed_device(it, host, attempts, config.settings.mask) for it in host.devices]
    devices += _runtime_only_devices(host, attempts, config.settings.mask)
    ram = [HOST_RAM, WINDOWS_RAM] if windows.in_wsl() else [HOST_RAM]
    return Inventory(
        devices=tuple(devices),
        pools=(*map(read_pool, ram), *host.vram),
        absent=tuple(kind for kind in KIND_NAMES if all(it.kind != kind for it in devices)),
        windows_routes=tuple({it.name: 0 for it in attempts if ram_pool(it) == WINDOWS_RAM}),
        runtime={
            "harness": harness_version(),
            "python": platform.python_version(),
            "os": platform.platform(),
            "wsl": windows.in_wsl(),
        },
    )


def read_inventory(path: Path) -> Inventory:
    try:
        inventory = msgspec.json.decode(read_text(path, _MAX_BYTES), type=Inventory)
        pools = {pool.name for pool in inventory.pools}
        for device in inventory.devices:
            if device.kind not in KIND_NAMES:
                raise ValueError(f"{device.kind!r:.40} is not a kind of device")
            if missing := {HOST_RAM, device.pool} - pools:
                raise ValueError(f"it has no pool {missing.pop()!r:.40}")
        if not inventory.devices:
            raise ValueError("it lists no device")
        if any((pool.available_bytes or 0) < 0 for pool in inventory.pools):
            raise ValueError("a pool's size is negative")
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise BadInput(
            f"--hardware {path} is not usable: {error}. "
            'Create the file with "edge-harness devices --json FILE" on the other host.'
        ) from None
    return inventory


def ram_pool(route: ResolvedRoute) -> str:
    """Return the route's RAM pool. Windows workers use Windows' RAM under WSL, but not Wine."""
    is_foreign = route.interpreter and route.interpreter.is_foreign
    return WINDOWS_RAM if is_foreign and windows.in_wsl() else HOST_RAM


def _attempts(config: Config, name: str) -> list[ResolvedRoute]:
    """Resolve the route on each device. A kind with no device gives one unavailable route."""
    spec, settings, found = config.routes[name], config.route_settings[name], []
    for kind in filter(KIND_NAMES.__contains__, spec.devices):
        for number in itertools.count():
            route = resolve(spec, replace(settings, device=f"{kind}:{number}", mask=()))
            if route.available or not number:
                found.append(route)
            if not route.available:
                break
    return found


def _listed_device(
    device: HostDevice, host: Survey, attempts: list[ResolvedRoute], mask: tuple[str, ...]
) -> ListedDevice:
    same_kind = [it for it in attempts if it.device.kind == device.kind]
    tried = [it for it in same_kind if device.suits(it.spec.vendor)]
    routes = {
        it.name: None
        for it in tried
        if it.available and host.identify(it.device, it.spec.vendor) == device
    }
    missing = {
        it.name: (it.reason or "the runtime does not find this device.").removeprefix(
            f"{it.name}: "
        )
        for it in tried
        if it.name not in routes
    }
    reason = None
    if device.kind in mask:
        reason = f"The device is masked. Remove {device.kind} from --mask."
    elif not routes:
        # Suggest the vendor's own route, which is the most useful one to set up.
        best = max(tried, key=lambda it: bool(it.spec.vendor), default=None)
        detail = f" {best.name}: {missing[best.name]}" if best else ""
        reason = device.problem or f"The device is present, but no route can use it.{detail}"
    return ListedDevice(
        **asdict(device),
        runnable=not reason,
        reason=reason,
        routes=tuple(routes),
        missing_routes=missing,
    )


def _runtime_only_devices(
    host: Survey, attempts: list[ResolvedRoute], mask: tuple[str, ...]
) -> list[ListedDevice]:
    """List the devices that only a runtime finds: emulators, and kinds that the OS omits."""
    seen = [it for it in attempts if it.available and not host.identify(it.device, it.spec.vendor)]
    devices: list[ListedDevice] = []
    for kind, emulated in dict.fromkeys((it.device.kind, it.emulated) for it in seen):
        routes = [it for it in seen if (it.device.kind, it.emulated) == (kind, emulated)]
        number = sum(it.kind == kind for it in (*host.devices, *devices))
        devices.append(
            ListedDevice(
                kind,
                routes[0].device.name or f"{'emulated ' if emulated else ''}{KIND_NAMES[kind]}",
                ram_pool(routes[0]),
                id=f"{kind}:{number}",
                runnable=kind not in mask,
                reason=f"The device is masked. Remove {kind} from --mask."
                if kind in mask
                else None,
                routes=tuple({it.name: None for it in routes}),
                emulated=emulated,
            )
        )
    return devices
