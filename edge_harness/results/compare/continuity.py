"""Keep a test in its series when the test stopped before all its params were known."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from ...config.settings import UNNAMED_MODEL
from .runs import SETUP_PARAMS, CaseRun, Series


def continue_series(runs: list[CaseRun]) -> list[CaseRun]:
    """Move each result with unknown params to the next matching series, or else the previous."""
    results = (each for run in runs for each in run.results.items())
    complete = {series for series, it in results if it.outcome == "passed" or it.measurements}
    closings = {run.closing[0] for run in runs if run.closing}
    named = (it for it in closings if it.model != UNNAMED_MODEL)
    complete |= {it for it in named if None not in it.setup.values()}
    if any(not complete.issuperset(_series_of(run)) for run in runs):
        _reassign(reversed(runs), complete)
        _reassign(runs, complete)
    return runs


def _series_of(run: CaseRun) -> list[Series]:
    return [*run.results, *(run.closing[:1] if run.closing else ())]


def _reassign(runs: Iterable[CaseRun], complete: set[Series]) -> None:
    seen: dict[tuple[str, str, str], dict[Series, set[str]]] = defaultdict(dict)
    matches = cache(_matches)
    for run in runs:
        for series in _series_of(run):
            peers = seen[series.host, series.route, series.name]
            if series in complete:
                peers[series] = peers.pop(series, {series.model})  # The nearest comes last.
                peers[series].add(run.model)
                continue
            # The model is unknown if a server was down, or a graph test stopped before loading.
            alike = (it for it in reversed(peers) if series.model in (UNNAMED_MODEL, *peers[it]))
            fitting = (it for it in alike if it not in run.results and matches(series, it))
            if not (found := next(fitting, None)):
                continue
            if series in run.results:
                run.results[found] = run.results.pop(series)
            elif run.closing:
                run.closing = found, run.closing[1]


def _matches(partial: Series, complete: Series) -> bool:
    """Return whether the two series agree in every param that `partial` knows."""
    known, expected = partial.params, complete.params
    keys = [key for key in (*SETUP_PARAMS, *known) if known.get(key, False) is not None]
    return all(known.get(key) == expected.get(key) for key in keys)
