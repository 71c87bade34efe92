"""Which runs stand on each side of a comparison, and which series face each other."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import BadInput
from .comparison import MetricComparison, Pairing, compare
from .runs import CaseRun, Series, latest

_SELECTORS = ("host", "route", "model", "variant", "dtype", "backend", "config", "image")
# What two named sides must share, from the most to the least. The first that pairs any is used.
_LIKENESSES = (
    ("host", "route", "model"),
    ("route", "model"),
    ("host", "model"),
    ("model",),
    ("host", "route"),
    ("route",),
    (),
)


@dataclass(frozen=True)
class Side:
    runs: list[CaseRun]
    """All that is known of it, oldest first."""
    named: list[CaseRun] | None = None
    """The runs that it means, unless it means all of them."""


def compare_sides(
    base: Side,
    new: Sequence[CaseRun],
    threshold: float,
    baselines: Iterable[str] = (),
    may_differ: bool = False,
) -> list[MetricComparison]:
    """With `may_differ`, sides that share no series are paired by the work that they did."""
    accepted = {run for run_id in baselines for run in find_run(base.runs, run_id)}
    accepted.update(base.named or ())
    runs = base.runs
    if base.named:
        ends = {(run.host, run.route, run.kind): run.ts for run in base.named}
        runs = [
            it for it in runs if (end := ends.get((it.host, it.route, it.kind))) and it.ts <= end
        ]
        runs.sort(key=lambda run: (run.ts, run in accepted))
    judged = {run.key for run in new}
    earlier = [run for run in runs if run in accepted or run.key not in judged]
    if not may_differ:
        return compare(earlier, new, threshold, accepted, with_unfixed=True)
    pairing = _pairing(base.named or earlier, new)
    return compare(earlier, new, threshold, accepted, pairing, only_base=base.named)


def side_of(
    operand: str, history: Callable[[], list[CaseRun]], load: Callable[[Path], list[CaseRun]]
) -> Side:
    """An operand is a file, a selector such as `route:ort-cpu`, or a run's id."""
    if os.path.exists(operand):
        return Side(load(Path(operand)))
    key, _, value = operand.partition(":")
    if key in _SELECTORS and value:
        runs = [run for run in history() if _has(run, key, value)]
        if not runs:
            raise BadInput(f'No run has the {key} "{value}". See "edge-harness history list".')
        return Side(runs, latest(runs))
    if operand.endswith((".json", ".jsonl")):
        raise BadInput(f"There is no file {operand}. Check the path.")
    return Side(history(), find_run(history(), operand))


def find_run(runs: Sequence[CaseRun], run_id: str) -> list[CaseRun]:
    """One for each of the run's cases. The start or the end of an id will do."""
    found = [run for run in runs if run.run_id == run_id]
    if run_id and not found:
        found = [it for it in runs if it.run_id.startswith(run_id) or it.run_id.endswith(run_id)]
    ids = list(dict.fromkeys(run.run_id for run in found))
    if len(ids) != 1:
        problem = f"could be {ids[0]} or {ids[1]}" if ids else "is not a run of this history"
        raise BadInput(f'"{run_id}" {problem}. "edge-harness history list" shows the ids.')
    return found


def _has(run: CaseRun, key: str, value: str) -> bool:
    found = (getattr(series, key, None) or series.params.get(key) for series in run.results)
    return value == getattr(run, key, None) or value in found


def _pairing(base: Sequence[CaseRun], new: Sequence[CaseRun]) -> Pairing:
    ours = dict.fromkeys(series for run in new for series in run.results)
    theirs = dict.fromkeys(series for run in base for series in run.results)
    # Two models can share a graph's series, which must not keep their own from being paired.
    own = [series for run in new for series in run.results if series.model == run.model] or ours
    if not theirs.keys().isdisjoint(own):
        return lambda series: series if series in theirs else None
    for shared in _LIKENESSES:
        candidates = {_work(series, shared): series for series in theirs}
        pairs = {series: candidates.get(_work(series, shared)) for series in ours}
        if any(map(pairs.get, own)):
            return pairs.get
    raise BadInput(
        "The two sides have no criterion or benchmark in common. "
        '"edge-harness history list" shows what each ran.'
    )


def _work(series: Series, shared: tuple[str, ...]) -> tuple[str, ...]:
    return (*(getattr(series, key) for key in shared), series.name, repr(series.workload))
