"""The settings that are needed to read a graph and to choose its inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Self

from ...config.settings import Settings


@dataclass(frozen=True)
class GraphOptions:
    """Each field has the name and the meaning of a setting."""

    inputs: Path | None = None
    dim: Mapping[str, int] = field(default_factory=dict)
    format: str | None = None
    opset: int | None = None
    component: str | None = None
    source_model: str | None = None
    exporter: str | None = None

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(**{each.name: getattr(settings, each.name) for each in fields(cls)})
