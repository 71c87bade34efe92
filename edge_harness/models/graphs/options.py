"""The settings that are needed to read a graph and to choose its inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import product
from pathlib import Path
from typing import Self

from ...config.settings import Settings
from ...errors import BadInput


@dataclass(frozen=True)
class GraphOptions:
    """The user's options for a graph file: its inputs, its expected format and its origin.

    Each field is copied from the setting of the same name. `dim` has one size per dimension.
    """

    inputs: Path | None = None
    dim: Mapping[str, int] = field(default_factory=dict)
    format: str | None = None
    opset: int | None = None
    component: str | None = None
    source_model: str | None = None
    exporter: str | None = None

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Return the options in `settings`. Raise BadInput if a --dim has several sizes."""
        first, *others = cls.for_each_shape(settings)
        if others:
            raise BadInput(
                "--dim gives a dimension several sizes, and only place and accept run several "
                "shapes. Give one size at a time here."
            )
        return first

    @classmethod
    def for_each_shape(cls, settings: Settings) -> list[Self]:
        """Return the options for every combination of the sizes in --dim."""
        given = {each.name: getattr(settings, each.name) for each in fields(cls)}
        sizes = ([it] if isinstance(it, int) else it for it in settings.dim.values())
        shapes = (dict(zip(settings.dim, each, strict=True)) for each in product(*sizes))
        return [replace(cls(**given), dim=shape) for shape in shapes]
