"""Convert the results of llama-benchy, mjolnir and llama-bench to records."""

import csv
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from ...errors import BadInput
from ..record import Metric, Record
from . import llama_bench
from .imported import ImportedSweep, Origin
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


def import_file(path: Path, origin: Origin) -> list[Record]:
    """Return the file's results as records, or an empty list if no known tool wrote the file."""
    records: list[Record] = []
    warnings, rows = [], []
    for number, text in read_chunks(path):
        documents, has_rest = salvage(text, lambda it: _is_run(it) or llama_bench.is_result(it))
        if has_rest:
            warnings.append(f"{path}, line {number}: skipped text that is not a complete run.")
        rows += [each for each in documents if not _is_run(each)]
        for document in filter(_is_run, documents):
            with _naming_faults(f"{path}, line {number}"):
                read = _read_mjolnir if "cells" in document else _read_benchy
                records += read(document).records(origin)
    with _naming_faults(str(path)):
        if not (records or rows):
            warnings, rows = [], llama_bench.read_csv(path)
        records += [it for sweep in llama_bench.sweeps_of(rows) for it in sweep.records(origin)]
    for warning in warnings:
        logger.warning(warning)
    return records


def _is_run(document: dict[str, Any]) -> bool:
    return "benchmarks" in document or "cells" in document


@contextmanager
def _naming_faults(place: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, csv.Error) as error:
        why = f"it has no {error}" if isinstance(error, KeyError) else error
        raise BadInput(
            f"{place}: cannot import this run ({why}). Use the original, unedited file."
        ) from None


def _read_benchy(document: dict[str, Any]) -> ImportedSweep:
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
    return ImportedSweep(
        tool="llama-benchy",
        version=version,
        ts=document["timestamp"],
        params=params,
        cells=cells,
        **_common_fields(document),
    )


def _read_mjolnir(document: dict[str, Any]) -> ImportedSweep:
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
    return ImportedSweep(
        tool="mjolnir",
        ts=document["ts"],
        host=msgspec.convert(document.get("host"), str | None),
        params=params,
        window=window,
        cells=cells,
        **_common_fields(document),
    )


def _common_fields(document: dict[str, Any]) -> dict[str, Any]:
    return {
        "identity": document,
        "model": msgspec.convert(document["model"], str),
        "header": {key: it for key, it in document.items() if key not in ("benchmarks", "cells")},
    }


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
