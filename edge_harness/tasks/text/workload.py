"""The work that `ab` gives a text model: a short prompt and a few generated tokens."""

import asyncio
import itertools
import statistics
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import asdict, dataclass

from ...errors import WorkerError
from ...models.tokenizer import Prompt
from ...routes.resolve import ResolvedRoute
from ...sessions.stream import TokenStream
from ...sessions.text import TextEngine
from ..workload import AbWorkload, Outputs
from .fresh_prompts import FreshPrompts
from .prompt_set import RAW_TEXTS

# Many short measurements resolve more than a few long ones, because a pair then shares its noise.
_DEFAULT_TOKENS, _DEFAULT_CPU_TOKENS = (128, 32), (32, 8)
_COMPARED_PROMPTS, _COMPARED_TOKENS = ("story", "explanation", "python"), 16
_MIN_CONTEXT = 128  # The compared prompts and their answers fit in this, with any tokenizer.


@dataclass(frozen=True)
class RequestSizes:
    prompt_tokens: int
    gen_tokens: int
    context_tokens: int
    concurrency: int

    @property
    def context_needed(self) -> int:
        return max(_MIN_CONTEXT, self.context_tokens + self.prompt_tokens + self.gen_tokens)


def default_lengths(*routes: ResolvedRoute) -> dict[str, tuple[int, ...]]:
    """Return the settings of a request's lengths that are short enough for all these routes."""
    has_cpu = any(route.device.kind == "cpu" for route in routes)
    prompt, generated = _DEFAULT_CPU_TOKENS if has_cpu else _DEFAULT_TOKENS
    return {"prompt_tokens": (prompt,), "gen_tokens": (generated,), "context_tokens": (0,)}


def request_sizes(route: ResolvedRoute) -> list[RequestSizes]:
    settings = route.settings
    lengths = (getattr(settings, name) or it for name, it in default_lengths(route).items())
    return list(itertools.starmap(RequestSizes, itertools.product(*lengths, settings.concurrency)))


class TextWorkload(AbWorkload):
    def __init__(self, sizes: RequestSizes, engine: Callable[[], Awaitable[TextEngine]]) -> None:
        self._sizes, self._open_engine, self.params = sizes, engine, asdict(sizes)
        self.metrics = {"ttft_s": ("s", "lower"), "decode_tok_s": ("tok/s", "higher")}
        if sizes.gen_tokens == 1:
            self.metrics = {"ttft_s": ("s", "lower")}

    async def load(self) -> Sequence[TextEngine]:
        self._engine = await self._open_engine()
        self._prompts = FreshPrompts(self._engine.tokenizer.encode)
        return [self._engine]

    async def measure(self, number: int) -> Mapping[str, float]:
        sizes = self._sizes
        length = sizes.context_tokens + sizes.prompt_tokens
        seeds = (f"{number} {sizes} {request}" for request in range(sizes.concurrency))
        prompts = [self._prompts.seeded(seed, length) for seed in seeds]
        requests = (self._generate(it, sizes.gen_tokens, ignore_eos=True) for it in prompts)
        usages = [stream.usage for stream in await asyncio.gather(*requests)]
        if self._engine.stops_at_end_of_text and any(it.finish_reason == "stop" for it in usages):
            return {}
        if not all(usage.completion_tokens for usage in usages):
            raise WorkerError(f"{self._engine.route.name}: a request ended without any token.")
        if any(usage.why_untimed for usage in usages):
            return {}
        values = {name: [getattr(usage, name) for usage in usages] for name in self.metrics}
        return {name: statistics.fmean(each) for name, each in values.items() if None not in each}

    async def outputs(self) -> Outputs:
        return {
            f"the {name} prompt": (await self._generate(RAW_TEXTS[name], _COMPARED_TOKENS)).text
            for name in _COMPARED_PROMPTS
        }

    async def _generate(self, prompt: Prompt, tokens: int, ignore_eos: bool = False) -> TokenStream:
        stream = await self._engine.submit(prompt, max_tokens=tokens, ignore_eos=ignore_eos)
        async with stream:
            return await stream.finish()
