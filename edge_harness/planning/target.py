"""Where a route's worker would run: its device, and the pools that it would draw on."""

import platform
from dataclasses import dataclass, replace

from ..machine.devices.survey import survey
from ..machine.hardware import HOST_RAM, WINDOWS_RAM, HostDevice
from ..machine.resources import processor, usable_cores
from ..routes.inventory import Inventory, ListedDevice, ram_pool
from ..routes.resolve import ResolvedRoute
from .ledger import LEDGER, Ledger, Reservation


@dataclass(frozen=True)
class Target:
    device: HostDevice
    ram: str
    cores: int
    is_x86_linux: bool
    ledger: Ledger = LEDGER

    @property
    def is_here(self) -> bool:
        return self.ledger is LEDGER

    @property
    def lock_name(self) -> str:
        """The name of the device lock that a run on this target takes."""
        return self.device.id if self.device.kind == "gpu_discrete" else self.device.kind

    @property
    def lacks_vnni(self) -> bool:
        """Whether this is an x86 CPU that adds 8-bit products in 16 bits, which can overflow."""
        offered = self.device.instruction_sets
        return "avx2" in offered and not any("vnni" in name for name in offered)

    def needs(self, device_bytes: int, host_bytes: int) -> dict[str, int]:
        """Return the bytes needed per pool. `host_bytes` is the RAM of a discrete GPU's worker."""
        if self.device.kind == "gpu_discrete":
            return {self.device.pool: device_bytes, self.ram: host_bytes}
        return {self.ram: device_bytes}


def target_of(route: ResolvedRoute) -> Target:
    kind = route.device.kind
    if kind == "cpu" or route.emulated:
        device = replace(processor(), id="cpu:0")
    else:
        found = survey().identify(route.device, route.spec.vendor) if route.available else None
        pool = "vram" if kind == "gpu_discrete" else ram_pool(route)
        device = found or HostDevice(kind, route.device.name or kind, pool, id=f"{kind}:0")
    is_x86_linux = (platform.system(), platform.machine()) == ("Linux", "x86_64")
    return Target(device, ram_pool(route), usable_cores(), is_x86_linux)


def recorded_target(host: Inventory, device: ListedDevice, route: str) -> Target:
    pools = {pool.name: pool for pool in host.pools}
    on_windows = route in host.windows_routes or device.pool == WINDOWS_RAM
    ram = WINDOWS_RAM if on_windows and WINDOWS_RAM in pools else HOST_RAM
    cores = next((each.cores for each in host.devices if each.cores), usable_cores())
    system = str(host.runtime.get("os")) if isinstance(host.runtime, dict) else ""
    is_x86_linux = system.startswith("Linux-") and "-x86_64" in system and not on_windows
    return Target(device, ram, cores, is_x86_linux, Ledger(pools.__getitem__))


def reserve(route: ResolvedRoute, purpose: str, size: int, host_bytes: int = 0) -> Reservation:
    """Reserve `size` bytes on the route's device. Raises Refused if a pool has too little."""
    needs = target_of(route).needs(size, host_bytes or size)
    return LEDGER.reserve(purpose, needs, route.settings.memory_limit)
