"""Turn test results and verdicts into records, and append each to the history immediately."""

from typing import Any

import msgspec

from ...bench.limits import LimitCheck
from ...config.secrets import scrub_record, secret_values
from ...config.settings import Settings
from ...errors import HarnessError
from ...machine.laptop import host_name
from ...machine.resources import usable_cores
from ...results.history import writing as history
from ...results.record import Outcome, Record, new_run_id, to_storable
from ...results.verdict import CaseResults, Verdict
from ...routes.provenance import describe_environment
from ...tasks.task import Case

_OUTCOMES: dict[Verdict, Outcome] = {Verdict.PASS: "passed", Verdict.FAIL: "failed"}
_PARAMS_WHEN_CHANGED = (
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens"),
    *("cuda_graphs", "compile", "cpu_offload", "genai", "variant"),
    *("gpu_layers", "kv_dtype"),
)


class Recorder:
    def __init__(self) -> None:
        self.run_id = new_run_id()
        self.records: list[Record] = []
        self.failure: HarnessError | None = None
        """The error from writing a record, if any. The run continues, and fails at the end."""

    def write(
        self, case: Case, params: dict[str, Any], uses_model: bool = True, **fields: Any
    ) -> Record:
        """Build a record, remove its secrets, append it to the history and return it."""
        route, settings = case.route, case.route.settings
        unscrubbed = Record(
            run_id=self.run_id,
            host=settings.host or host_name(),
            route=route.name,
            params={**_params(case, uses_model), **{k: to_storable(v) for k, v in params.items()}},
            environment=describe_environment(route, case.versions),
            **fields,
        )
        record = msgspec.convert(scrub_record(to_storable(unscrubbed), secrets_of(case)), Record)
        self.records.append(record)
        try:
            history.append(settings.history, record)
        except HarnessError as error:
            self.failure = error
        return record

    def close(self, case: Case, results: CaseResults) -> None:
        """Write the closing `run` record. A run without this record counts as interrupted."""
        unchecked = [LimitCheck(limit) for limit in results.unchecked_limits]
        self.write(
            case,
            {},
            model=case.route.settings.model,
            kind="run",
            name="acceptance" if results.kind == "criterion" else "benchmarks",
            outcome=_OUTCOMES.get(results.verdict, "skipped"),
            reason=case.route.reason or " ".join(map(str, unchecked)) or None,
            evidence={
                "verdict": results.verdict.value,
                "only": results.scope,
                "device": case.observed_device,
                "emulated": case.route.emulated,
                "deselected": [*results.absent(), *results.left_out],
                "not_reached": results.pending,
                **({"limits": unchecked} if unchecked else {}),
            },
        )


def secrets_of(case: Case) -> list[str]:
    """Return the secret values that the case's records and messages must not contain."""
    spec = case.route.spec
    options = spec.provider.options if spec.provider else {}
    return secret_values(spec.env, options, case.route.settings.label)


def _params(case: Case, uses_model: bool) -> dict[str, Any]:
    """Return the params that describe the setup. A value that is not known is None."""
    route, settings, defaults = case.route, case.route.settings, Settings()
    threads = {"threads": settings.threads or usable_cores()}
    has_no_choice = settings.device or len(route.spec.devices) == 1
    return {
        # A test that uses no model records no dtype, so other tests cannot change its series.
        "dtype": case.dtype if uses_model or settings.dtype != "auto" else None,
        "device": route.device.kind if has_no_choice or route.available else None,
        **({} if route.spec.backend.is_external else threads),
        "emulated": route.emulated if route.available or route.emulated else None,
        **case.params,
        **{
            name: getattr(settings, name)
            for name in _PARAMS_WHEN_CHANGED
            if getattr(settings, name) != getattr(defaults, name)
        },
    }
