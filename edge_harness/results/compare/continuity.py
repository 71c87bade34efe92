"""A test that stops early never learns some of its params, yet its series must go on."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from ...config.settings import UNNAMED_MODEL
from .runs import SETUP_PARAMS, CaseRun, Series


def continue_series(runs: list[CaseRun]) -> list[CaseRun]:
    """File such a test under the next series that fits it and passed, or else under the last."""
    results = (each for run in runs for each in run.results.items())
    whole = {series for series, result in results if result.outcome == "passed" or result.figures}
    closings = {run.closing[0] for run in runs if run.closing}
    whole |= {it for it in closings if it.model != UNNAMED_MODEL and None not in it.setup.values()}
    if any(not whole.issuperset(_series_of(run)) for run in runs):
        _refile(reversed(runs), whole)
        _refile(runs, whole)
    return runs


def _series_of(run: CaseRun) -> list[Series]:
    return [*run.results, *(run.closing[:1] if run.closing else ())]


def _refile(runs: Iterable[CaseRun], whole: set[Series]) -> None:
    met: dict[tuple[str, str, str], dict[Series, set[str]]] = defaultdict(dict)
    may_be = cache(_may_be)
    for run in runs:
        for series in _series_of(run):
            kin = met[series.host, series.route, series.name]
            if series in whole:
                kin[series] = kin.pop(series, {series.model})  # The nearest comes last.
                kin[series].add(run.model)
                continue
            # A server that is down names no model, and a graph's test may stop before it names one.
            alike = (it for it in reversed(kin) if series.model in (UNNAMED_MODEL, *kin[it]))
            fitting = (it for it in alike if it not in run.results and may_be(series, it))
            if not (found := next(fitting, None)):
                continue
            if series in run.results:
                run.results[found] = run.results.pop(series)
            elif run.closing:
                run.closing = found, run.closing[1]


def _may_be(partial: Series, whole: Series) -> bool:
    """Return whether the two agree in every param that the first one knows."""
    ours, theirs = partial.params, whole.params
    keys = [key for key in (*SETUP_PARAMS, *ours) if ours.get(key, False) is not None]
    return all(ours.get(key) == theirs.get(key) for key in keys)
