"""A host's devices, as the OS reports them, and the memory pools that they use."""

from dataclasses import dataclass

HOST_RAM = "host_ram"
WINDOWS_RAM = "windows_ram"
"""The RAM of the Windows host under WSL. It includes WSL's own `host_ram`."""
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
    """The free memory, or None if the driver does not report it."""


@dataclass(frozen=True)
class HostDevice:
    kind: str
    name: str
    pool: str = HOST_RAM
    vendor: str | None = None
    id: str = ""
    """The device's kind and its index within that kind, such as gpu_discrete:0."""
    driver: str | None = None
    problem: str | None = None
    """The reason why no runtime can use the device, followed by the remedy."""
    compute_capability: float | None = None
    instruction_sets: tuple[str, ...] = ()
    cores: int | None = None
    numa_nodes: tuple[int, ...] = ()
    uuid: str | None = None

    def suits(self, vendor: str | None) -> bool:
        """Return whether a route for this vendor's accelerators could use the device."""
        return vendor is None or self.vendor in (None, vendor)


@dataclass(frozen=True)
class DetectedDevice:
    """A device that has no id yet, with its dedicated memory, if any."""

    device: HostDevice
    total_bytes: int | None = None
    available_bytes: int | None = None
