"""Devices, the choice of one, and the inspection that lists them."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Device:
    kind: str
    id: str = "0"
    """What the provider selects it by."""
    name: str | None = None
    emulated: bool = False
    driver: str | None = None
    provider_version: str | None = None

    def __str__(self) -> str:
        return f"{self.kind} ({self.name})" if self.name else self.kind


@dataclass
class ProviderChoice:
    """The provider that a worker must use, and on which device."""

    name: str
    options: dict[str, str] = field(default_factory=dict)
    folder: str | None = None
    """The folder in which the user says that its library is."""
    device: Device = Device("cpu")
    cache: str | None = None
    """A folder for what it compiles, already keyed on the graph."""


@dataclass
class InspectionRequest:
    modules: list[str]
    provider: ProviderChoice
    lister: str | None
    """Names a function from this request to a list of devices. None means just the CPU.

    The function raises LookupError to say why there is no device ("its torch has no CUDA").
    """


@dataclass
class Inspection:
    """An interpreter's devices, or the problem that keeps a route from using it."""

    devices: list[Device] = field(default_factory=list)
    problem: str | None = None
    timed_out: bool = False
