"""Compute the sweep's metrics from token arrival times. docs/benchmarks.md defines them."""

import itertools
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

METRICS: dict[str, tuple[str, Literal["higher", "lower"]]] = {
    "ttfr_s": ("s", "lower"),
    "ttft_s": ("s", "lower"),
    "itl_s": ("s", "lower"),
    "decode_tok_s": ("tok/s", "higher"),
    "total_decode_tok_s": ("tok/s", "higher"),
    "prefill_tok_s": ("tok/s", "higher"),
    "peak_tok_s": ("tok/s", "higher"),
    "energy_j_per_token": ("J/token", "lower"),
}
_PEAK_S = 1.0
_TOGETHER_S = 0.005


@dataclass(frozen=True)
class Timeline:
    """The times of one completed request, in seconds since the start of its run."""

    sent_s: float
    first_response_s: float
    token_s: Sequence[float]
    """Token times. The first chunk has one time; later chunks are spread over their intervals."""
    prompt_tokens: int
    cached_tokens: int | None = None

    def decoded_s(self) -> Sequence[float]:
        """Return the token times after the first chunk, whose decode time cannot be measured."""
        return self.token_s[bisect_right(self.token_s, self.token_s[0]) :]


@dataclass
class Batch:
    """One run: a cell's requests, sent at once."""

    finished: list[Timeline] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    untimed: list[str] = field(default_factory=list)
    """For each request whose times or counts cannot be trusted, the reason."""
    duration_s: float = 0.0
    joules: float | None = None
    client_cpu_s: float = 0.0
    client_busy_s: float = 0.0
    """The client's CPU time, plus the time that it waited for a CPU core."""

    @property
    def tokens(self) -> int:
        return sum(len(request.token_s) for request in self.finished)

    @property
    def client_busy_share(self) -> float:
        """The client's busy share of the decode time. Counting prefill would hide an overload."""
        firsts, lasts = ([it.token_s[end] for it in self.finished] or [0.0] for end in (0, -1))
        return min(1.0, self.client_busy_s / (max(lasts) - min(firsts) or self.duration_s))

    def __str__(self) -> str:
        failed = f", {len(self.failures)} requests failed" if self.failures else ""
        untimed = f", {len(self.untimed)} requests gave no speed" if self.untimed else ""
        return f"{self.tokens} tokens in {self.duration_s:.2f} s{failed}{untimed}"


def samples_of(batches: Sequence[Batch], sent_before: int = 0) -> dict[str, list[float]]:
    """Return each metric's samples. `sent_before` counts context tokens that may be cached."""
    samples: dict[str, list[float]] = {name: [] for name in METRICS}
    for batch in batches:
        decoded = [request.decoded_s() for request in batch.finished]
        for request, times in zip(batch.finished, decoded, strict=True):
            first_s = request.token_s[0]
            samples["ttfr_s"].append(request.first_response_s - request.sent_s)
            samples["ttft_s"].append(first_s - request.sent_s)
            samples["itl_s"] += [round(b - a, 7) for a, b in itertools.pairwise([first_s, *times])]
            if times:
                samples["decode_tok_s"].append(len(times) / (times[-1] - first_s))
        if batch.finished and not batch.failures:  # A failed request makes the totals invalid.
            for name, value in _totals(batch, decoded, sent_before).items():
                samples[name].append(value)
    return {name: values for name, values in samples.items() if values}


def _totals(batch: Batch, decoded: list[Sequence[float]], sent_before: int) -> dict[str, float]:
    firsts = [request.token_s[0] for request in batch.finished]
    prefill_s = max(firsts) - min(request.sent_s for request in batch.finished)
    new_tokens = sum(request.prompt_tokens - sent_before for request in batch.finished)
    totals = {"prefill_tok_s": new_tokens / prefill_s}
    if times := sorted(itertools.chain.from_iterable(decoded)):
        span_s = times[-1] - min(firsts)
        totals["total_decode_tok_s"] = mean = len(times) / span_s
        totals["peak_tok_s"] = max(mean, _peak_per_second(batch.finished))
    if batch.joules:  # Zero means that the counter is too coarse for such a short run.
        totals["energy_j_per_token"] = batch.joules / batch.tokens
    return totals


def _peak_per_second(requests: Sequence[Timeline]) -> float:
    """Return the most tokens that were decoded in any one second.

    A token counts in proportion to how much of its decode time lies in that second. Counting whole
    tokens would round a steady 5.1 tok/s up to 6.
    """
    curves = [_progress(request.token_s) for request in requests]
    times = np.unique(np.concatenate([at for at, _ in curves]))
    total = np.zeros(len(times))
    for at, tokens in curves:
        total += np.interp(times, at, tokens)
    starts = np.concatenate([times, times - _PEAK_S])
    gains = np.interp(starts + _PEAK_S, times, total) - np.interp(starts, times, total)
    return float(gains.max()) / _PEAK_S


def _progress(token_s: Sequence[float]) -> tuple[list[float], list[int]]:
    """Return times, and the tokens up to each time. Tokens that arrived together share a time."""
    counts = [0]
    while counts[-1] < len(token_s):
        counts.append(bisect_right(token_s, token_s[counts[-1]] + _TOGETHER_S, lo=counts[-1]))
    return [token_s[count - 1] for count in counts[1:]], counts[1:]
