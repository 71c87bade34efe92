"""The cells of a route's sweep."""

import itertools
from dataclasses import asdict, dataclass, replace

from ..errors import BadInput
from ..planning.plan import Plan
from ..planning.planner import make_plan
from ..routes.resolve import ResolvedRoute

_DEFAULT_TOKENS, _DEFAULT_CPU_TOKENS = (2048, 128), (256, 32)
_MAX_CELLS = 10_000


@dataclass(frozen=True)
class Cell:
    """One combination of lengths and concurrency in a sweep."""

    prompt_tokens: int
    gen_tokens: int
    context_tokens: int
    concurrency: int
    phase: str | None = None
    """`cached` if the backend has received the context before."""

    @property
    def length(self) -> int:
        return self.context_tokens + self.prompt_tokens + self.gen_tokens

    def params(self) -> dict[str, object]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def __str__(self) -> str:
        context = f"{self.context_tokens}{self.phase or 'context'}-" if self.context_tokens else ""
        return f"{context}{self.prompt_tokens}in-{self.gen_tokens}out-x{self.concurrency}"


def cells_of(route: ResolvedRoute, to_soak: bool = False) -> list[Cell]:
    """Return the sweep's cells, or the soak's one cell: first lengths, highest concurrency."""
    settings = route.settings
    prompt, generated = _DEFAULT_CPU_TOKENS if route.device.kind == "cpu" else _DEFAULT_TOKENS
    axes = (
        settings.prompt_tokens or (prompt,),
        settings.gen_tokens or (generated,),
        settings.context_tokens,
        settings.concurrency,
    )
    sizes = list(itertools.islice(itertools.product(*axes), _MAX_CELLS + 1))
    if len(sizes) > _MAX_CELLS:
        raise BadInput(f"A sweep has at most {_MAX_CELLS:,} cells. Shorten its lists.")
    fresh = [Cell(*size) for size in sizes]
    if to_soak:
        return [replace(fresh[0], concurrency=max(settings.concurrency))]
    return fresh + [Cell(*size, phase="cached") for size in sizes if size[2]]


def plan_for(plan: Plan, cells: list[Cell]) -> Plan:
    """Plan again for the largest cell, keeping any length or sequence count that the user set."""
    assert plan.model
    route = plan.route
    needed = min(max(cell.length for cell in cells), plan.model.architecture.context_limit)
    settings = replace(route.settings, max_model_len=route.settings.max_model_len or needed)
    return make_plan(replace(route, settings=settings), max(cell.concurrency for cell in cells))
