"""How a fault and its control join the catalogue."""

from collections.abc import Callable
from dataclasses import dataclass

FAULTS = []


@dataclass(frozen=True)
class Fault:
    kind: str
    inject: Callable
    control: Callable
    """A similar change that does no harm. The harness must pass it."""
    outcome: str
    """What the harness reports. "passed" marks a fault that the harness is known to miss."""

    def __str__(self):
        return self.inject.__name__


def faults_of(kind):
    """Return a decorator that lists a fault."""

    def fault(control, outcome="failed"):
        def add(inject):
            FAULTS.append(Fault(kind, inject, control, outcome))
            return inject

        return add

    return fault
