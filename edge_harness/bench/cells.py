"""The cells of a route's sweep."""

import itertools
from dataclasses import asdict, dataclass, replace

from ..errors import BadInput
from ..planning.plan import Plan
from ..planning.planner import make_plan
from ..routes.resolve import ResolvedRoute

_USUAL_TOKENS, _TOKENS_ON_A_CPU = (2048, 128), (256, 32)
_MOST_CELLS = 10_000


@dataclass(frozen=True)
class Cell:
    prompt_tokens: int
    gen_tokens: int
    context_tokens: int
    concurrency: int
    phase: str | None = None
    """`cached` where the backend has been sent the context before."""

    @property
    def length(self) -> int:
        return self.context_tokens + self.prompt_tokens + self.gen_tokens

    def params(self) -> dict[str, object]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def __str__(self) -> str:
        context = f"{self.context_tokens}{self.phase or 'context'}-" if self.context_tokens else ""
        return f"{context}{self.prompt_tokens}in-{self.gen_tokens}out-x{self.concurrency}"


def cells_of(route: ResolvedRoute, to_soak: bool = False) -> list[Cell]:
    """A soak has one: the sweep's first lengths, at its highest concurrency."""
    settings = route.settings
    prompt, generated = _TOKENS_ON_A_CPU if route.device.kind == "cpu" else _USUAL_TOKENS
    axes = (
        settings.prompt_tokens or (prompt,),
        settings.gen_tokens or (generated,),
        settings.context_tokens,
        settings.concurrency,
    )
    sizes = list(itertools.islice(itertools.product(*axes), _MOST_CELLS + 1))
    if len(sizes) > _MOST_CELLS:
        raise BadInput(f"A sweep has at most {_MOST_CELLS:,} cells. Shorten its lists.")
    fresh = [Cell(*size) for size in sizes]
    if to_soak:
        return [replace(fresh[0], concurrency=max(settings.concurrency))]
    return fresh + [Cell(*size, phase="cached") for size in sizes if size[2]]


def plan_for(usual: Plan, cells: list[Cell]) -> Plan:
    """With the sequences and the length that the largest cell needs, unless they were set."""
    assert usual.model
    route = usual.route
    needed = min(max(cell.length for cell in cells), usual.model.architecture.context_limit)
    settings = replace(route.settings, max_model_len=route.settings.max_model_len or needed)
    return make_plan(replace(route, settings=settings), max(cell.concurrency for cell in cells))
