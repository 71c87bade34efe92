"""A short piece of work for a model, which `edge-harness ab` repeats on both sides."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from ..sessions.session import Session
from ..worker.wire.tensors import Array
from .outputs.bounds import FLOAT32_DB

Outputs = Mapping[str, str | Array]
"""A model's outputs by name. Texts must be equal to agree, and tensors must be close."""


class AbWorkload(ABC):
    """One size of work for one case. `Case.workloads` returns them."""

    params: Mapping[str, object]
    """The sizes that tell this workload from the case's others, such as the prompt's length."""
    metrics: Mapping[str, tuple[str, Literal["higher", "lower"]]]
    """Each metric's unit, and the direction that is better."""
    explaining: frozenset[str] = frozenset()
    """The metrics that are shown, but that do not decide the verdict."""
    least_snr_db: float = FLOAT32_DB
    """The signal-to-noise ratio that this side's precision allows its tensors to fall to."""

    @abstractmethod
    async def load(self) -> Sequence[Session]:
        """Load the model unless it is loaded, and return its sessions. The caller closes them."""

    @abstractmethod
    async def measure(self, number: int) -> Mapping[str, float]:
        """Measure once, if possible in under a second. The same `number` means the same input."""

    @abstractmethod
    async def outputs(self) -> Outputs:
        """Return the outputs for a few inputs that never change."""

    def remarks(self, verdicts: Mapping[str, str]) -> Iterable[str]:
        """Return what a user should be told about these verdicts of the metrics."""
        return ()
