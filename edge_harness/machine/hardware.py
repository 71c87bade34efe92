"""A host's devices, as its OS reports them, and the pools of memory that they draw on."""

from dataclasses import dataclass

HOST_RAM = "host_ram"
WINDOWS_RAM = "windows_ram"
"""Under WSL, the whole machine's RAM. WSL's own `host_ram` is a part of it."""
RAM_POOLS = (HOST_RAM, WINDOWS_RAM)

AMD, INTEL, NVIDIA, QUALCOMM = "AMD", "Intel", "NVIDIA", "Qualcomm"
VENDORS = {
    0x1002: AMD,
    0x1022: AMD,
    0x8086: INTEL,
    0x10DE: NVIDIA,
    0x17CB: QUALCOMM,
    0x4D4F4351: QUALCOMM,  # "QCOM", its ACPI name, which is what Windows reports.
}
KIND_NAMES = {
    "gpu_discrete": "discrete GPU",
    "gpu_integrated": "integrated GPU",
    "npu": "NPU",
    "cpu": "CPU",
}


@dataclass(frozen=True)
class Pool:
    name: str
    total_bytes: int | None
    available_bytes: int | None
    """None where the driver does not say."""


@dataclass(frozen=True)
class HostDevice:
    kind: str
    name: str
    pool: str = HOST_RAM
    vendor: str | None = None
    id: str = ""
    """Its kind and its number among that kind, as in gpu_discrete:0."""
    driver: str | None = None
    problem: str | None = None
    """What keeps every runtime off it, and the remedy."""
    compute_capability: float | None = None
    instruction_sets: tuple[str, ...] = ()
    cores: int | None = None
    numa_nodes: tuple[int, ...] = ()
    uuid: str | None = None

    def suits(self, vendor: str | None) -> bool:
        """Whether a route for that vendor's accelerators could take it."""
        return vendor is None or self.vendor in (None, vendor)


@dataclass(frozen=True)
class Found:
    """A device before it is numbered, with its own memory if it has some."""

    device: HostDevice
    total_bytes: int | None = None
    available_bytes: int | None = None
