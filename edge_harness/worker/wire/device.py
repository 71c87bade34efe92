"""A device, as a runtime reports it."""

from dataclasses import dataclass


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
