"""Run an A/B test and record its result, for `edge-harness ab` and the `edge_ab` fixture."""

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import get_args

import msgspec

from ...bench.ab.contender import Contender
from ...bench.ab.experiment import Experiment
from ...config import values
from ...config.secrets import scrub_data
from ...config.settings import parse_value
from ...errors import HarnessError
from ...results.ab import RECORD_NAME, AbComparison, AbOutputs, AbResult, AbSide, AbVerdict
from ...results.record import Metric, Outcome, to_plain
from ...routes.table import Config, load_config
from ..recording.notes import Notes
from ..recording.recorder import Recorder, secrets_of

_OUTCOMES: dict[AbVerdict, Outcome] = {"regressed": "failed", "inconclusive": "skipped"}


@dataclass(frozen=True)
class AbRunner:
    """The `edge_ab` fixture."""

    config: Config
    case_options: Mapping[str, object]
    recorder: Recorder
    notes: Notes

    async def __call__(
        self,
        a: Mapping[str, object],
        b: Mapping[str, object],
        *,
        threshold: float | str = 0.05,
        max_time: float = 300,
        **settings: object,
    ) -> AbResult:
        """Compare two sides as `edge-harness ab` does. Other keywords apply to both sides."""
        shared = load_config({**self.config.options, **self.case_options, **settings})
        share = parse_value(values.share, threshold, "threshold")
        seconds = parse_value(values.seconds, max_time, "max_time")
        result = await run_and_record(Experiment(shared, a, b, share, seconds), self.recorder)
        self.notes(summary=str(result))
        return result


async def run_and_record(experiment: Experiment, recorder: Recorder) -> AbResult:
    """Run the test. It is recorded even if it breaks off, unless the sides did not load."""
    try:
        await experiment.run()
    except HarnessError as error:
        if experiment.has_loaded:
            _record(experiment, recorder, error)
        raise
    return _record(experiment, recorder, None)


def _record(experiment: Experiment, recorder: Recorder, error: HarnessError | None) -> AbResult:
    a, b, pairs = experiment.a, experiment.b, experiment.pairs
    secrets = [*secrets_of(a.case), *secrets_of(b.case)]
    evidence = scrub_data(to_plain(_result_of(experiment, error is None)), secrets)
    result = msgspec.convert(evidence, AbResult)
    if error:
        evidence["error"] = {"code": error.code, "exit_status": int(error.exit_status)}
    metrics = {
        f"{side}.{key}": Metric(unit, better, samples[key])
        for side, samples in (("a", pairs.a), ("b", pairs.b))
        for index, workload in enumerate(a.workloads)
        for name, (unit, better) in workload.metrics.items()
        if (key := a.key(index, name)) in samples
    }
    window = experiment.window
    outcome = "failed" if error else _OUTCOMES.get(result.verdict, "passed")
    recorder.write(
        b.case,
        {"a": result.a.label, "b": result.b.label},
        kind="benchmark",
        name=RECORD_NAME,
        model=b.route.settings.model,
        outcome=outcome,
        reason=None if outcome == "passed" else scrub_data(str(error or result), secrets),
        metrics=metrics,
        window=window and {**window.to_json(), "earlier_attempts": experiment.earlier_attempts},
        evidence=evidence,
    )
    return result


def _result_of(experiment: Experiment, is_valid: bool) -> AbResult:
    comparisons = list(_comparisons(experiment, is_valid))
    deciding = [it for it in comparisons if it.metric not in experiment.pairs.explaining]
    verdicts = {it.metric: it.verdict for it in comparisons}
    remarks = [each for workload in experiment.a.workloads for each in workload.remarks(verdicts)]
    return AbResult(
        a=_describe_side(experiment.a),
        b=_describe_side(experiment.b),
        verdict=min((it.verdict for it in deciding), key=get_args(AbVerdict).index),
        comparisons=comparisons,
        outputs=_agreement(experiment),
        threshold=experiment.threshold,
        pairs=experiment.pairs.count,
        seconds=round(experiment.pairs.seconds, 3),
        in_blocks=experiment.in_blocks,
        notes=[*remarks, *_notes(experiment, deciding)],
    )


def _describe_side(side: Contender) -> AbSide:
    route, case = side.route, side.case
    return AbSide(side.label, route.name, route.settings.model, case.dtype, case.versions)


def _comparisons(experiment: Experiment, is_valid: bool) -> Iterator[AbComparison]:
    pairs, both = experiment.pairs, (experiment.a.workloads, experiment.b.workloads)
    for index, (a, b) in enumerate(zip(*both, strict=True)):
        params = {
            name: size if b.params.get(name, size) == size else f"{size} → {b.params[name]}"
            for name, size in a.params.items()
        }
        for name, (unit, better) in a.metrics.items():
            found = AbComparison(
                metric=name, params=params, unit=unit, better=better, verdict="inconclusive"
            )
            if (key := experiment.a.key(index, name)) in pairs.a:
                ratio = pairs.ratio(key)
                found.verdict = ratio.verdict(better, experiment.threshold)
                found.ratio = ratio.value
                found.interval = (ratio.low, ratio.high) if math.isfinite(ratio.high) else None
                found.a, found.b = statistics.median(pairs.a[key]), statistics.median(pairs.b[key])
            if not is_valid:
                found.verdict = "incomparable"
            yield found


def _agreement(experiment: Experiment) -> AbOutputs:
    """Return whether the outputs agree, with the first check that says otherwise."""
    for agree in (False, None):
        if found := [check for check in experiment.outputs if check.ok is agree]:
            return AbOutputs(agree, str(found[0]))
    if not experiment.outputs:
        return AbOutputs(None, "no output was compared")
    return AbOutputs(True, str(min(experiment.outputs, key=lambda it: it.highest_bound_db)))


def _notes(experiment: Experiment, comparisons: list[AbComparison]) -> Iterator[str]:
    if experiment.in_blocks:
        yield "Both sides did not fit in memory, so each pair is two blocks, loaded in turn."
    for name, side in (("A", experiment.a), ("B", experiment.b)):
        if side.route.emulated:
            yield f"{name} ran on an emulator, so its speed says nothing about the real device."
        if side.idler.server_never_rests:
            yield f"The server of {name} kept using the CPU while idle, which may slow the other."
    undecided = [it for it in comparisons if it.verdict == "inconclusive"]
    if untimed := dict.fromkeys(it.metric for it in undecided if it.ratio is None):
        yield f'No pair gave {" or ".join(untimed)}. "edge-harness bench" on each side says why.'
    if experiment.pairs.seconds >= experiment.max_time and any(it.ratio for it in undecided):
        yield "The time ran out before every metric was decided. Raise --max-time or --threshold."
