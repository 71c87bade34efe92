"""Convert other tools' results to records: llama-benchy's JSON and mjolnir's history."""

import hashlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import msgspec

from ...errors import BadInput
from ..record import Metric, Record, canonical, to_json
from .salvage import read_chunks, salvage

logger = logging.getLogger(__name__)

_LESS_LATENCY = "less the measured latency"
# llama-benchy's metric name -> (the harness's name, definition). Histories store the definitions
# and compare them, so do not reword them.
_BENCHY_METRICS = {
    "tg_throughput": ("total_decode_tok_s", "all requests' tokens after their first, a second"),
    "tg_req_throughput": ("decode_tok_s", "a request's tokens after its first, a second"),
    "pp_throughput": ("prefill_tok_s", f"all prompts' tokens a second; for one, {_LESS_LATENCY}"),
    "pp_req_throughput": ("request_prefill_tok_s", f"a prompt's tokens a second, {_LESS_LATENCY}"),
    "peak_throughput": ("peak_tok_s", "all requests' tokens in the best second"),
    "peak_req_throughput": ("request_peak_tok_s", "a request's tokens in its best second"),
    "ttfr": ("ttfr_s", "time to the first response"),
    "est_ppt": ("prefill_s", f"time to the first response, {_LESS_LATENCY}"),
    "e2e_ttft": ("ttft_s", "time to the first token"),
}
_MJOLNIR_METRICS = {
    "tg_tps": "tg_throughput",
    "pp_tps": "pp_throughput",
    "peak_tps": "peak_throughput",
    "ttfr_ms": "ttfr",
}
_SHAPE = ("prompt_tokens", "gen_tokens", "context_tokens", "concurrency")
_BENCHY_SHAPE = ("prompt_size", "response_size", "context_size", "concurrency")
_MJOLNIR_SHAPE = ("prompt", "gen", "context", "concurrency")


@dataclass(frozen=True)
class Origin:
    """The host, route and labels to record, which an imported file may not contain."""

    default_host: str
    host: str | None = None
    route: str = "server"
    variant: str | None = None
    labels: dict[str, str] | None = None


@dataclass(frozen=True)
class _Sweep:
    """One run of either tool."""

    tool: Literal["llama-benchy", "mjolnir"]
    version: str | None
    ts: str
    host: str | None
    params: dict[str, Any]
    window: dict[str, Any] | None
    cells: list[tuple[dict[str, Any], dict[str, Metric], dict[str, Any]]]
    """Each cell's params, its metrics, and the cell as the source wrote it."""


def import_file(path: Path, origin: Origin) -> list[Record]:
    """Return the file's results as records, or an empty list if neither tool wrote the file."""
    records: list[Record] = []
    warnings = []
    for number, text in read_chunks(path):
        documents, has_rest = salvage(text, lambda each: "benchmarks" in each or "cells" in each)
        if has_rest:
            warnings.append(f"{path}, line {number}: skipped text that is not a complete run.")
        for document in documents:
            try:
                read = _read_mjolnir if "cells" in document else _read_benchy
                records += _records(read(document), document, origin)
            except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
                why = f"it has no {error}" if isinstance(error, KeyError) else error
                raise BadInput(
                    f"{path}, line {number}: cannot import this run ({why}). "
                    "Use the original, unedited file."
                ) from None
    for warning in warnings if records else ():
        logger.warning(warning)
    return records


def _read_benchy(document: dict[str, Any]) -> _Sweep:
    version = msgspec.convert(document["version"], str)
    # llama-benchy has changed its metric definitions between minor versions.
    source = f"llama-benchy {'.'.join(version.split('.')[:2])}"
    mode = document.get("latency_mode")
    cells = [
        (
            _shape(cell, _BENCHY_SHAPE, cell.get("is_context_prefill_phase")),
            dict(_metrics({key: cell.get(key) for key in _BENCHY_METRICS}, source, mode)),
            cell,
        )
        for cell in document["benchmarks"]
    ]
    params = {"prefix_caching": True} if document.get("prefix_caching_enabled") else {}
    for shape, _, _ in cells:
        if params and shape["context_tokens"]:
            shape.setdefault("phase", "cached")
    return _Sweep("llama-benchy", version, document["timestamp"], None, params, None, cells)


def _read_mjolnir(document: dict[str, Any]) -> _Sweep:
    cells = []
    for cell in document["cells"]:
        measurements = {name: cell.get(key) for key, name in _MJOLNIR_METRICS.items()}
        metrics = dict(_metrics(measurements, "llama-benchy under mjolnir", "generation"))
        cells.append((_shape(cell, _MJOLNIR_SHAPE, cell.get("prefill_phase")), metrics, cell))
    params = {key: document[key] for key in ("image", "config", "backend") if document.get(key)}
    if document.get("exact_tg") is False:
        params["exact_tg"] = False
    window = None
    if (gate := document.get("gate")) is not None:
        clean = gate.get("clean") is True
        reasons = [] if clean else [gate.get("note") or "mjolnir's gate was not clean"]
        window = {**gate, "clean": clean, "reasons": reasons}
    host = msgspec.convert(document.get("host"), str | None)
    return _Sweep("mjolnir", None, document["ts"], host, params, window, cells)


def _shape(cell: dict[str, Any], keys: tuple[str, ...], fills_context: object) -> dict[str, Any]:
    sizes = msgspec.convert([cell[key] for key in keys], list[int], strict=False)
    phase = {"phase": "context"} if fills_context else {}
    return {**dict(zip(_SHAPE, sizes, strict=True)), **phase}


def _metrics(
    measurements: dict[str, Any], source: str, latency_mode: object
) -> Iterator[tuple[str, Metric]]:
    for key, stats in measurements.items():
        if stats is None:
            continue
        name, meaning = _BENCHY_METRICS[key]
        definition = f"{source} {key}: {meaning}"
        if _LESS_LATENCY in meaning:
            definition += f" (mode {latency_mode})"
        samples = msgspec.convert(stats.get("values") or [stats["mean"]], list[float | None])
        values = [value for value in samples if value is not None]
        if name.endswith("tok_s"):
            yield name, Metric("tok/s", "higher", values, definition)
        else:
            yield name, Metric("s", "lower", [ms / 1000 for ms in values], definition)


def _records(sweep: _Sweep, document: dict[str, Any], origin: Origin) -> Iterator[Record]:
    when = datetime.fromisoformat(sweep.ts)
    when = when.astimezone(UTC) if when.tzinfo else when.replace(tzinfo=UTC)
    # The same run always gets the same id, so that importing it again adds nothing.
    digest = hashlib.sha256(canonical(to_json(document))).hexdigest()[:8]
    header = {key: it for key, it in document.items() if key not in ("benchmarks", "cells")}
    params = {**sweep.params, **({"variant": origin.variant} if origin.variant else {})}
    shared: dict[str, Any] = {
        "run_id": f"{when:%Y%m%dT%H%M%SZ}-{digest}",
        "ts": when.isoformat(timespec="seconds"),
        "host": origin.host or sweep.host or origin.default_host,
        "route": origin.route,
        "model": msgspec.convert(document["model"], str),
        "window": sweep.window,
        "environment": {"versions": {sweep.tool: sweep.version}, "labels": origin.labels or {}},
    }
    for shape, metrics, cell in sweep.cells:
        yield Record(
            kind="benchmark",
            name="sweep",
            outcome="passed" if metrics else "skipped",
            reason=None if metrics else f"{sweep.tool} has no measurements for this cell.",
            params={**params, **shape},
            metrics=metrics,
            evidence={"imported_from": sweep.tool, "source": cell},
            **shared,
        )
    # The harness did not observe this run, so the run has no verdict.
    evidence = {"verdict": None, "imported_from": sweep.tool, "source": header}
    yield Record(
        kind="run", name="benchmarks", outcome="passed", params=params, evidence=evidence, **shared
    )
