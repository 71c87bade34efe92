"""Measure one cell of the sweep."""

import contextlib
import logging
import statistics
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ..errors import WorkerError
from ..sessions.activity import Activity, ActivityUnreadable, Speculation
from ..sessions.session import Observable
from ..sessions.text import TextEngine
from .batches import Sender
from .cells import Cell
from .speeds import Batch, Timeline, samples_of

_log = logging.getLogger(__name__)

DEFAULT_RUNS = 6
_PROGRESS_S = 10.0
_BOTTLENECK_SHARE = 0.8


@dataclass(frozen=True)
class PrefixCache:
    """Whether the backend reused a cached context."""

    was_used: bool
    basis: str
    """The evidence: `reported` by the server, known for the `backend`, or from `timing`."""
    detail: str

    def __str__(self) -> str:
        hedge = "probably " if self.basis == "timing" else ""
        verb = "came" if self.was_used else "did not come"
        return f"the context {hedge}{verb} from a cache: {self.detail}"


@dataclass
class CellRuns:
    """The results of one cell. Each run is added as it ends, so an interruption keeps them."""

    cell: Cell
    batches: list[Batch] = field(default_factory=list)
    is_timed_by_client: bool = False
    """Whether the client measured the token times. A worker timestamps its own tokens."""
    energy_sources: list[str] = field(default_factory=list)
    speculative: Speculation | None = None
    preemptions: int | None = None
    prefix_cache: PrefixCache | None = None
    planned: dict[str, int | None] = field(default_factory=dict)

    @property
    def finished(self) -> list[Timeline]:
        return [request for batch in self.batches for request in batch.finished]

    @property
    def failures(self) -> Counter[str]:
        return Counter(why for batch in self.batches for why in batch.failures)

    def record_conditions(self, engine: TextEngine, sender: Sender) -> None:
        self.is_timed_by_client = not engine.observes(Observable.TOKEN_TIMES)
        self.energy_sources = sender.meter.sources
        self.planned = {"max_num_seqs": engine.max_num_seqs, "max_model_len": engine.max_model_len}

    @property
    def untimed(self) -> Counter[str]:
        return Counter(why for batch in self.batches for why in batch.untimed)

    @property
    def requests(self) -> int:
        return len(self.finished) + self.failures.total() + self.untimed.total()

    @property
    def timed_batches(self) -> list[Batch]:
        """The runs with no untimed request. Empty if they are less than half of the runs."""
        timed = [batch for batch in self.batches if not batch.untimed]
        return timed if 2 * len(timed) >= len(self.batches) else []

    def samples(self) -> dict[str, list[float]]:
        return samples_of(self.timed_batches, self.cell.context_tokens if self.cell.phase else 0)

    @property
    def why_untimed(self) -> str | None:
        """The reason why the cell has no samples although requests completed, or None."""
        return self._explain_untimed() if self.untimed and not self.timed_batches else None

    def _explain_untimed(self) -> str:
        commonest, _ = self.untimed.most_common(1)[0]
        return f"{self.untimed.total()} of {self.requests} requests gave no speed. {commonest}"

    def explain_failures(self) -> str:
        failed, (commonest, _) = self.failures.total(), self.failures.most_common(1)[0]
        return f"{failed} of {self.requests} requests failed. Most often: {commonest}"

    def to_json(self) -> dict[str, Any]:
        lengths = sorted({request.prompt_tokens for request in self.finished})
        client = self._client()
        notes = [str(self.prefix_cache)] if self.prefix_cache else []
        if self.untimed and (kept := len(self.timed_batches)):
            notes.append(f"only {kept} runs gave samples: {self._explain_untimed()}")
        if client and client["is_bottleneck"]:
            notes.append(
                f"the client was the bottleneck, {client['busy_share']:.0%} busy: "
                "the server may be faster than this"
            )
        if set(lengths) - {asked := self.cell.length - self.cell.gen_tokens}:
            notes.append(f"the prompts had {lengths[0]} to {lengths[-1]} tokens, not {asked}")
        if (slots := self.planned.get("max_num_seqs")) and slots < self.cell.concurrency:
            notes.append(f"only {slots} requests ran at once, and the rest queued")
        if self.speculative:
            notes.append(describe_speculation(self.speculative))
        if self.preemptions:
            notes.append(f"{self.preemptions} preemptions")
        return {
            "runs": len(self.batches),
            "requests": self.requests,
            "failed_requests": self.failures.total(),
            "failures": dict(self.failures.most_common(10)),
            "untimed_requests": self.untimed.total(),
            "prompt_lengths": lengths,
            "planned": self.planned,
            "client": client,
            "energy_sources": self.energy_sources,
            "speculative": self.speculative,
            "preemptions": self.preemptions,
            "prefix_cache": self.prefix_cache,
            "summary": "\n".join(notes) or None,
        }

    def _client(self) -> dict[str, Any] | None:
        batches = [batch for batch in self.timed_batches if batch.finished]
        if not (self.is_timed_by_client and batches):
            return None
        share = statistics.median(batch.client_busy_share for batch in batches)
        cpu_s = sum(batch.client_cpu_s for batch in batches) / sum(it.tokens for it in batches)
        return {
            "busy_share": share,
            "cpu_s_per_token": cpu_s,
            "is_bottleneck": share >= _BOTTLENECK_SHARE,
        }


async def run_cell(engine: TextEngine, runs: CellRuns) -> None:
    """Warm up, run the cell's timed batches, and add the results to `runs`."""
    cell, settings = runs.cell, engine.route.settings
    count = settings.runs or DEFAULT_RUNS
    _log.info("%s: %d warm-up and %d timed runs", cell, settings.warmup_runs, count)
    shown = time.monotonic()
    with Sender(engine, cell) as sender:
        runs.record_conditions(engine, sender)
        for _ in range(settings.warmup_runs):
            await sender.send(fresh=True)
        cold = await sender.send(gen_tokens=1) if cell.phase else None
        before = await _activity(engine)
        for number in range(1, count + 1):
            runs.batches.append(batch := await sender.send())
            if (now := time.monotonic()) - shown >= _PROGRESS_S:
                shown = now
                _log.info("  run %d of %d: %s", number, count, batch)
    if before and (after := await _activity(engine)) and not after.fell_since(before):
        runs.speculative = after.speculation_since(before)
        runs.preemptions = after.gain_since(before, "preemptions")
    if cold and cold.finished and runs.finished:
        runs.prefix_cache = PrefixCache(False, "backend", "this route has no prefix cache")
        if engine.route.spec.backend.may_cache_prefixes:
            runs.prefix_cache = detect_prefix_cache(cell, cold.finished, runs.finished)


def describe_speculation(seen: Speculation) -> str:
    rate = "unknown" if seen.acceptance_rate is None else f"{seen.acceptance_rate:.2f}"
    return (
        f"speculation: acceptance length {seen.acceptance_length:.2f}, rate {rate}, "
        f"by position {seen.accepted_by_position} of {seen.drafts} drafts"
    )


async def _activity(engine: TextEngine) -> Activity | None:
    with contextlib.suppress(ActivityUnreadable, WorkerError):  # The requests report such errors.
        return await engine.activity()
    return None


def detect_prefix_cache(cell: Cell, cold: list[Timeline], warm: list[Timeline]) -> PrefixCache:
    """Detect a prefix cache. It counts as used if it saved at least half of the context."""
    context = cell.context_tokens
    reported = [it.cached_tokens for it in warm if it.cached_tokens is not None]
    if len(reported) == len(warm):
        tokens = statistics.median_low(reported)
        detail = f"the server reported {tokens} of {context} tokens as cached"
        return PrefixCache(tokens >= context / 2, "reported", detail)
    cold_s, warm_s = (
        statistics.median(it.token_s[0] - it.sent_s for it in requests) for requests in (cold, warm)
    )
    half_saved = (cell.prompt_tokens + context / 2) / (cell.prompt_tokens + context)
    detail = f"the first token took {warm_s:.3f} s, against {cold_s:.3f} s when it was first sent"
    return PrefixCache(warm_s <= cold_s * half_saved, "timing", detail)
