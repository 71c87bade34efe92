"""The planner's answer for one route."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ..config.values import format_size
from ..errors import Refusal, Refused
from ..models.model import Model
from ..routes.resolve import ResolvedRoute
from .budget import Budget, Workload
from .support import Support
from .target import Target


@dataclass(frozen=True)
class Demand:
    """The memory that a plan needs from one pool."""

    name: str
    needed_bytes: int
    free_bytes: int | None
    """The pool's free memory. None if unknown, in which case the demand was not checked."""

    @property
    def is_short(self) -> bool:
        return self.free_bytes is not None and self.needed_bytes > self.free_bytes

    def __str__(self) -> str:
        free = "whose free memory is unknown and was not checked"
        if self.free_bytes is not None:
            free = f"of which {format_size(self.free_bytes)} is free"
        return f"{format_size(self.needed_bytes)} of {self.name}, {free}"


@dataclass(frozen=True)
class Offload:
    """How a model's layers are split between a GPU and the CPU. The output layer counts as one."""

    layers: int
    on_gpu: int
    fitting: int | None
    """The most layers that fit on the GPU. None if its free memory is unknown."""

    def __str__(self) -> str:
        room = "" if self.fitting is None else f", and {self.fitting} fit there"
        return f"{self.on_gpu} of {self.layers} layers are offloaded to the GPU{room}."


@dataclass(frozen=True)
class Plan:
    route: ResolvedRoute
    refusals: tuple[Refusal, ...]
    """The reasons for refusing the plan or, in an admitted plan, for skipping other routes."""
    admitted: bool = False
    model: Model | None = None
    dtype: str | None = None
    workload: Workload | None = None
    budget: Budget | None = None
    target: Target | None = field(default=None, repr=False)
    demands: tuple[Demand, ...] = ()
    digests: dict[str, str] | None = None
    """Each weight file's SHA-256, with --digest-weights."""
    support: Support | None = None
    """None for an exported model, and if the route or the weight format is refused."""
    offload: Offload | None = None
    """None unless the route can put some of the layers on its GPU."""
    task: str | None = None
    """The task's name. None for text generation."""
    skipped: tuple[Refusal, ...] = ()
    """The part of `refusals` that is about other devices and routes."""

    def admission(self) -> tuple[Model, str, Workload, Budget]:
        """Return the model, dtype, workload and budget. Raises Refused if not admitted."""
        if not self.admitted:
            raise Refused(*self.refusals)
        assert self.model and self.dtype and self.workload and self.budget  # noqa: PT018
        return self.model, self.dtype, self.workload, self.budget

    def describe_skipped(self) -> str:
        """Say in one line why other devices and routes were not chosen."""
        devices: dict[str, dict[str, None]] = {}
        for refusal in self.skipped:
            devices.setdefault(refusal.code, {})[refusal.device or "any device"] = None
        causes = "; ".join(f"{code} on {', '.join(kinds)}" for code, kinds in devices.items())
        return f"Skipped: {causes}. For the details, pass --device or --route."

    def to_json(self) -> dict[str, Any]:
        chosen = self.target.device if self.admitted and self.target else None
        return {
            "admitted": self.admitted,
            "route": self.route.name,
            "device": self.route.device.kind if self.admitted else None,
            "device_id": chosen and chosen.id,
            "device_name": chosen and chosen.name,
            "emulated": self.route.emulated,
            "model": self.route.settings.model,
            "revision": self.model and self.model.files.revision,
            "dtype": self.dtype,
            **({"task": self.task} if self.task else {}),
            **(asdict(self.workload) if self.workload else {}),
            "refusals": [asdict(refusal) for refusal in self.refusals],
            "budget": self.budget and asdict(self.budget),
            "kv_is_upper_bound": self.model and not self.model.architecture.is_cache_known,
            "architecture_supported": self.support and self.support.is_supported,
            "pools": list(map(asdict, self.demands)),
            **({"offload": asdict(self.offload)} if self.offload else {}),
            **({"weights_sha256": self.digests} if self.digests else {}),
        }
