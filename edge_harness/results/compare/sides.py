"""Choose the runs on each side of a comparison, and pair their series."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from ...errors import BadInput
from .comparer import Pairing, compare
from .comparison import MetricComparison
from .runs import CaseRun, Series, latest

_SELECTORS = ("host", "route", "model", "variant", "dtype", "backend", "config", "image")
# Fields that paired series must share, strictest first. The first set that gives a pair is used.
_PAIRING_FIELDS = (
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
    """All runs of this side, oldest first."""
    named: list[CaseRun] | None = None
    """The runs that the user selected, or None for all runs."""
    is_group: bool = False
    """Whether a selector chose the runs. Then all of them count, and `named` has the latest."""


def compare_sides(
    base: Side,
    new: Sequence[CaseRun],
    threshold: float,
    baselines: Iterable[str] = (),
    may_differ: bool = False,
    older_new: Iterable[CaseRun] = (),
) -> list[MetricComparison]:
    """Compare the new runs with the base side.

    With `may_differ`, sides that share no series are paired by test name and workload.
    `older_new` has further runs of the new side, whose metrics count together with the new runs'.
    """
    accepted = {run for run_id in baselines for run in find_run(base.runs, run_id)}
    base_group = set(base.runs) - accepted if base.is_group else set()
    accepted.update(base.named or ())
    runs = base.runs
    if base.named:
        ends = {(run.host, run.route, run.kind): _order(run) for run in base.named}
        runs = [
            it
            for it in runs
            if (end := ends.get((it.host, it.route, it.kind))) and _order(it) <= end
        ]
        runs.sort(key=lambda run: (_order(run), run in accepted))
    new_keys = {run.key for run in new}
    earlier = [run for run in runs if run in accepted or run.key not in new_keys]
    if not may_differ:
        return compare(earlier, new, threshold, accepted, with_unfixed=True)
    pairing = _pairing(base.named or earlier, new)
    used = new_keys | {run.key for run in earlier}
    groups = base_group, [run for run in older_new if run.key not in used]
    only_base = None if base.is_group else base.named
    return compare(earlier, new, threshold, accepted, pairing, only_base=only_base, groups=groups)


def side_of(
    operand: str, history: Callable[[], list[CaseRun]], load: Callable[[Path], list[CaseRun]]
) -> Side:
    """Return the side that an argument names: a file, a selector (`route:ort-cpu`) or a run id."""
    if os.path.exists(operand):
        return Side(load(Path(operand)))
    key, _, value = operand.partition(":")
    if key in _SELECTORS and value:
        runs = [run for run in history() if _has(run, key, value)]
        if not runs:
            raise BadInput(f'No run has the {key} "{value}". See "edge-harness history list".')
        return Side(runs, latest(runs), is_group=True)
    if operand.endswith((".json", ".jsonl")):
        raise BadInput(f"There is no file {operand}. Check the path.")
    return Side(history(), find_run(history(), operand))


def find_run(runs: Sequence[CaseRun], run_id: str) -> list[CaseRun]:
    """Return the cases of the run with this id. A unique prefix or suffix of the id also works."""
    found = [run for run in runs if run.run_id == run_id]
    if run_id and not found:
        found = [it for it in runs if it.run_id.startswith(run_id) or it.run_id.endswith(run_id)]
    ids = list(dict.fromkeys(run.run_id for run in found))
    if len(ids) != 1:
        problem = f"could be {ids[0]} or {ids[1]}" if ids else "is not a run of this history"
        raise BadInput(f'"{run_id}" {problem}. "edge-harness history list" shows the ids.')
    return found


def _order(run: CaseRun) -> tuple[datetime, int]:
    """Return a sort key. Runs with a wrong clock share a `sort_time`, so their position decides."""
    return run.sort_time, run.position + 1 if run.has_wrong_clock else 0


def _has(run: CaseRun, key: str, value: str) -> bool:
    found = (getattr(series, key, None) or series.params.get(key) for series in run.results)
    return value == getattr(run, key, None) or value in found


def _pairing(base: Sequence[CaseRun], new: Sequence[CaseRun]) -> Pairing:
    new_series = dict.fromkeys(series for run in new for series in run.results)
    base_series = dict.fromkeys(series for run in base for series in run.results)
    # Two models can share a graph's series. Ignore those, so the models' series are still paired.
    own = [it for run in new for it in run.results if it.model == run.model] or new_series
    if not base_series.keys().isdisjoint(own):
        return lambda series: series if series in base_series else None
    for shared in _PAIRING_FIELDS:
        candidates = {_pairing_key(series, shared): series for series in base_series}
        pairs = {series: candidates.get(_pairing_key(series, shared)) for series in new_series}
        if any(map(pairs.get, own)):
            return pairs.get
    raise BadInput(
        "The two sides have no criterion or benchmark in common. "
        '"edge-harness history list" shows what each ran.'
    )


def _pairing_key(series: Series, shared: tuple[str, ...]) -> tuple[str, ...]:
    return (*(getattr(series, key) for key in shared), series.name, repr(series.workload))
