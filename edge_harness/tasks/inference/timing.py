"""Time a model's answers, for the `inference` benchmark and for `ab`."""

import asyncio
import statistics
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from itertools import count, cycle, islice

from ...worker.wire.tensors import Tensors
from ..workload import AbWorkload, Outputs
from .hooks import InferenceHooks
from .model import InferenceModel

_DEFAULT_S, _MAX_RUNS = 2.0, 1000
_AB_MEASUREMENT_S = 0.02


async def time_answers(model: InferenceModel, samples: list[Tensors]) -> dict[str, list[float]]:
    """Time `--runs` answers, or by default whole passes over the samples for two seconds."""
    settings, values = model.route.settings, defaultdict(list)
    # A device with static shapes compiles each bucket at its first use.
    warm_up = max(settings.warmup_runs, len(samples) * model.route.needs_static_shapes)
    for sample in islice(cycle(samples), warm_up):
        model.answer(sample)
    until = time.monotonic() + _DEFAULT_S
    for done, sample in zip(count(1), cycle(samples)):
        for name, value in model.timed(sample).items():
            values[name].append(value)
        await asyncio.sleep(0)  # An answer blocks, so a dirty window can cancel only here.
        is_enough = not done % len(samples) and (done >= _MAX_RUNS or time.monotonic() > until)
        if done == settings.runs or (is_enough and not settings.runs):
            break
    return values


def describe_timings(timings: Mapping[str, list[float]]) -> str:
    medians = ", ".join(f"{name} {statistics.median(it):.3g}" for name, it in timings.items())
    return f"{medians} (medians of {len(timings['model_s']):,} requests)"


class InferenceWorkload(AbWorkload):
    def __init__(
        self,
        task: InferenceHooks,
        load: Callable[[], Awaitable[InferenceModel]],
        samples: list[Tensors],
        least_snr_db: float,
    ) -> None:
        self._load, self._samples, self.least_snr_db = load, samples, least_snr_db
        self.params, self.metrics = {"task": task.name}, task.benchmark_metrics

    async def load(self) -> Sequence[InferenceModel]:
        self._model = await self._load()
        return [self._model]

    async def measure(self, number: int) -> Mapping[str, float]:
        sample = self._samples[number % len(self._samples)]
        timings: list[dict[str, float]] = []
        until = time.monotonic() + _AB_MEASUREMENT_S
        while not timings or time.monotonic() < until:
            timings.append(self._model.timed(sample))
        measured = self.metrics.keys() & timings[0].keys()
        return {name: statistics.median(it[name] for it in timings) for name in measured}

    async def outputs(self) -> Outputs:
        return self._model.task.comparable(self._model.answer(self._samples[0]))
