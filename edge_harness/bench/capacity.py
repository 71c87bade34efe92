"""Find the highest concurrency at which requests stay within the limits."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from ..config.limits import Limit, parse_limit
from ..errors import BadInput, Unverified
from ..routes.resolve import ResolvedRoute
from ..sessions.text import TextEngine
from .cells import Cell, cells_of
from .limits import LimitCheck, check_limit
from .sweep import CellRuns, run_cell

CAPACITY_METRIC = "max_concurrency"
# These get worse as concurrency rises. Totals get better, so they cannot bound the search.
_PER_REQUEST = ("ttfr_s", "ttft_s", "itl_s", "decode_tok_s")
# A worker allocates memory for every sequence when it loads, and a server is already loaded.
_WORKER_CEILING, _SERVER_CEILING = 16, 256


@dataclass(frozen=True)
class Level:
    """The results at one concurrency."""

    runs: CellRuns
    checks: list[LimitCheck]

    @property
    def ok(self) -> bool:
        return not self.runs.failures and all(check.ok for check in self.checks)

    def explain(self) -> str:
        if self.runs.failures:
            return self.runs.explain_failures()
        return " ".join(str(check) for check in self.checks if not check.ok)


@dataclass
class Capacity:
    """The state of the search. The concurrency of `cell` is the highest that is tried."""

    cell: Cell
    limits: list[Limit]
    levels: dict[int, Level] = field(default_factory=dict)

    @property
    def highest_within(self) -> int:
        return max((number for number, level in self.levels.items() if level.ok), default=0)

    @property
    def deciding_level(self) -> Level:
        """The highest level within the limits, or the level of one request if there is none."""
        return self.levels[self.highest_within or 1]

    def next_concurrency(self) -> int | None:
        """Double until a level breaks a limit, then bisect. Return None when the search is over."""
        low = self.highest_within
        broken = [number for number, level in self.levels.items() if not level.ok]
        chosen = (low + min(broken)) // 2 if broken else min(2 * low or 1, self.cell.concurrency)
        return chosen if chosen > low else None

    def to_json(self) -> dict[str, Any]:
        levels = [
            {
                "concurrency": number,
                "ok": level.ok,
                "limits": level.checks,
                "failed_requests": level.runs.failures.total(),
            }
            for number, level in sorted(self.levels.items())
        ]
        is_ceiling = self.highest_within == self.cell.concurrency
        summary = self._summary() if self.next_concurrency() is None else None
        return {"levels": levels, "is_lower_bound": is_ceiling, "summary": summary}

    def _summary(self) -> str:
        highest = self.highest_within
        if (above := self.levels.get(highest + 1)) is None:
            return f"{CAPACITY_METRIC} is at least {highest}. Raise --max-concurrency to try more."
        found = f"{CAPACITY_METRIC} is {highest}. At {highest + 1}: {above.explain()}"
        return "\n".join(filter(None, [found, above.runs.to_json()["summary"]]))


def request_limits(texts: tuple[str, ...]) -> list[Limit]:
    """Return the limits that bound the search. Raise BadInput if there are none."""
    limits = [parse_limit(text) for text in texts]
    if found := [it for it in limits if it.metric in _PER_REQUEST and it.applies_to("capacity")]:
        return found
    raise BadInput(
        f"The capacity benchmark needs a limit on one of {', '.join(_PER_REQUEST)}. "
        "Pass one, such as --limit 'ttft_s.p95<0.5'."
    )


def capacity_cells(route: ResolvedRoute) -> list[Cell]:
    """Return one cell for each combination of lengths, at the highest concurrency to try."""
    request_limits(route.settings.limit)
    default = _SERVER_CEILING if route.spec.backend.is_external else _WORKER_CEILING
    ceiling = route.settings.max_concurrency or default
    for limit in map(parse_limit, route.settings.limit):
        # A search that reaches the ceiling shows only that the capacity is at least that high.
        if limit.metric == CAPACITY_METRIC and limit.allows(ceiling) != limit.allows(math.inf):
            raise BadInput(
                f"The search ends at a concurrency of {ceiling}, so it cannot check the limit "
                f"{limit.text}. Raise --max-concurrency."
            )
    return list(dict.fromkeys(replace(cell, concurrency=ceiling) for cell in cells_of(route)))


async def find_capacity(engine: TextEngine, capacity: Capacity) -> None:
    """Measure levels of concurrency, and add them to `capacity` until the search is over."""
    while concurrency := capacity.next_concurrency():
        runs = CellRuns(replace(capacity.cell, concurrency=concurrency))
        await run_cell(engine, runs)
        samples = runs.samples()
        checks = [check_limit(it, samples.get(it.metric, ())) for it in capacity.limits]
        level = Level(runs, checks)
        if not (level.ok or runs.failures or any(check.ok is False for check in checks)):
            raise Unverified(f"At concurrency {concurrency}: {runs.why_untimed or level.explain()}")
        capacity.levels[concurrency] = level
