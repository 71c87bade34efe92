"""Types that describe devices, the choice of a device, and an interpreter's inspection."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Device:
    kind: str
    id: str = "0"
    """The id by which the provider selects the device."""
    name: str | None = None
    emulated: bool = False
    driver: str | None = None
    provider_version: str | None = None

    def __str__(self) -> str:
        return f"{self.kind} ({self.name})" if self.name else self.kind


@dataclass
class ProviderChoice:
    """The provider and the device that a worker must use."""

    name: str
    options: dict[str, str] = field(default_factory=dict)
    folder: str | None = None
    """The folder of the provider's library, if the user gave a folder."""
    device: Device = Device("cpu")
    cache: str | None = None
    """A folder for the provider's compiled code. The path is already specific to the graph."""


@dataclass
class InspectionRequest:
    modules: list[str]
    provider: ProviderChoice
    lister: str | None
    """The name of a function that takes this request and returns devices. None means the CPU.

    The function raises LookupError with the reason when there is no device.
    """


@dataclass
class Inspection:
    """An interpreter's devices, or the reason why a route cannot use the interpreter."""

    devices: list[Device] = field(default_factory=list)
    problem: str | None = None
    timed_out: bool = False
