"""The memory that this process has reserved for its workers."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..config.values import format_size
from ..errors import Refusal, Refused
from ..machine.devices.survey import read_pool
from ..machine.hardware import HOST_RAM, RAM_POOLS, WINDOWS_RAM, Pool

_SETTLED_MARGIN = 1.1
_INSIDE = {WINDOWS_RAM: HOST_RAM}
"""Pools that contain another pool: RAM that a WSL worker uses is also taken from Windows."""


@dataclass(eq=False)
class Reservation:
    ledger: "Ledger"
    pools: dict[str, int]
    reported: dict[str, int] = field(default_factory=dict)

    @property
    def is_held(self) -> bool:
        return self in self.ledger.reservations

    def correct(self, pool: str, peak_bytes: int) -> None:
        """Record the worker's measured peak. The reservation never shrinks: usage may grow."""
        if pool in self.pools:
            self.reported[pool] = peak_bytes
            self.pools[pool] = max(self.pools[pool], peak_bytes)

    def settle(self) -> None:
        """Shrink to the measured peak, for a worker that has already done its largest job."""
        for pool, peak_bytes in self.reported.items():
            self.pools[pool] = min(self.pools[pool], int(peak_bytes * _SETTLED_MARGIN))

    def release(self) -> None:
        """Release the memory. Call this only when nothing can be using the memory any more."""
        self.ledger.reservations.discard(self)


class Ledger:
    def __init__(self, measure: Callable[[str], Pool] = read_pool) -> None:
        self.reservations: set[Reservation] = set()
        self._measure = measure
        self._capacity: dict[str, int] = {}
        self._lock = threading.RLock()

    def free(self, pool: str, limit: int | None = None) -> int | None:
        """Return the bytes left to reserve, or None if unknown. `limit` caps a RAM pool."""
        limit = limit if pool in RAM_POOLS else None
        with self._lock:
            available = self._measure(pool).available_bytes
            if available is None and limit is None:
                return None
            active, inner = list(self.reservations), _INSIDE.get(pool, pool)
            reserved = sum(it.pools.get(name, 0) for it in active for name in pools_within(pool))
            room = [] if limit is None else [limit - reserved]
            if available is not None:
                # Measure capacity only while nothing is reserved, to avoid counting usage twice.
                if pool not in self._capacity or not any(pool in it.pools for it in active):
                    self._capacity[pool] = available + sum(
                        it.reported.get(inner, 0) for it in active
                    )
                room += [self._capacity[pool] - reserved, available]
            return max(0, min(room))

    def reserve(self, purpose: str, pools: Mapping[str, int], limit: int | None) -> Reservation:
        """Reserve memory in all of the pools, or raise Refused and reserve nothing."""
        with self._lock:
            for pool, needed in pools.items():
                free = self.free(pool, limit)
                if free is not None and needed > free:
                    raise Refused(memory_refusal(purpose, pool, needed, free))
            reservation = Reservation(self, dict(pools))
            self.reservations.add(reservation)
            return reservation


def pools_within(pool: str) -> set[str]:
    """Return the pools whose use takes memory from this pool, including the pool itself."""
    return {pool, _INSIDE.get(pool, pool)}


def memory_refusal(purpose: str, pool: str, needed: int, free: int, remedy: str = "") -> Refusal:
    return Refusal(
        "budget_exceeds_device",
        f"{purpose} needs {format_size(needed)} of {pool}, and {format_size(free)} is free.",
        remedy or "Free some memory, or choose a smaller model.",
    )


LEDGER = Ledger()
