"""Read the results of llama.cpp's llama-bench, in its json, jsonl and csv formats."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ...config.dtypes import dtype_name
from ...errors import BadInput
from ..record import Metric
from .imported import ImportedSweep
from .salvage import read_chunks

_TOOL = "llama-bench"
_HEADER = ("build_commit", "build_number", "cpu_info", "gpu_info", "model_type", "model_size")
_RESULTS = ("model_n_params", "stddev_ns", "avg_ts", "stddev_ts", "samples_ts")
# llama-bench can sweep any setting. One that is not at its default starts a series of its own.
_DEFAULTS = {
    "n_batch": ("2048",),
    "n_ubatch": ("512",),
    "poll": ("50",),
    "type_k": ("f16",),
    "type_v": ("f16",),
    "n_gpu_layers": ("99", "-1"),
    "split_mode": ("layer",),
    "cpu_mask": ("0x0",),
    "devices": ("auto",),
    "tensor_split": ("0.00",),
    "tensor_buft_overrides": ("none",),
    "use_mmap": ("1",),
}
# The descriptions whose first word is not the name of their quantisation.
_RENAMED = {"Q2_K - Medium": "Q2_K", "IQ3_S mix": "IQ3_M", "MXFP4 MoE": "MXFP4_MOE"}
_TYPE = re.compile(r".* ([IT]?Q\d_\w+|B?F16|F32|MXFP4_MOE|NVFP4)\b(?: - ([SML])[a-z]+)?")
_UNREAD_FORMAT = re.compile(r"\| model +\|.*\| +t/s \||CREATE TABLE IF NOT EXISTS llama_bench")
# For (has a prompt, generates): the metric and its definition, which histories store and compare.
_METRICS = {
    (True, False): ("prefill_tok_s", "llama-bench pp: prompt tokens a second"),
    (False, True): ("decode_tok_s", "llama-bench tg: generated tokens a second, with no sampling"),
    (True, True): ("combined_tok_s", "llama-bench pg: prompt and generated tokens a second"),
}
_Count = Annotated[int, msgspec.Meta(ge=0)]
_Duration = Annotated[float, msgspec.Meta(gt=0)]


class _Test(msgspec.Struct):
    """The fields of one result that become a record's own keys."""

    model_filename: str
    n_threads: int
    n_prompt: _Count
    n_gen: _Count
    test_time: str
    avg_ns: _Duration
    samples_ns: list[_Duration] = []
    n_depth: _Count = 0
    backends: str | None = None


def is_result(document: dict[str, Any]) -> bool:
    return "avg_ns" in document and "model_filename" in document


def read_csv(path: Path) -> list[dict[str, Any]]:
    """Return the rows of llama-bench's CSV. Raise BadInput for its formats that lack data."""
    rows: list[dict[str, Any]] = []
    names, separator = None, ","
    for number, line in read_chunks(path):
        if _UNREAD_FORMAT.match(line):
            raise BadInput(
                f"{path} is llama-bench's Markdown or SQL output, which cannot be imported. "
                'Run llama-bench with "-o json".'
            )
        # A file that was appended to repeats the header. A spreadsheet may change the separator.
        if header := re.match(r'"?build_commit"?([,;\t])', line):
            separator = header[1]
            names = next(csv.reader([line], delimiter=separator))
        elif names and separator in line:
            values = next(csv.reader([line], delimiter=separator))
            if len(values) != len(names):
                raise ValueError(f"line {number} has {len(values)} of {len(names)} columns")
            rows.append(dict(zip(names, values, strict=True)))
    return rows


def sweeps_of(rows: Sequence[dict[str, Any]]) -> Iterator[ImportedSweep]:
    """Yield a sweep for each model and setup of each run in the rows."""
    for run in _runs(rows):
        first = _test(run[0])
        setups = defaultdict(list)
        for row in run:
            setups[row["model_filename"], repr(_setup(row))].append(row)
        for own in setups.values():
            yield ImportedSweep(
                tool=_TOOL,
                version=f"{own[0]['build_commit']} ({own[0]['build_number']})",
                ts=first.test_time,
                identity=[first.test_time, first.model_filename, first.avg_ns],
                route=_TOOL,
                model=_test(own[0]).model_filename,
                params=_setup(own[0]),
                header={key: own[0].get(key) for key in _HEADER},
                cells=[(_shape(row), _metrics(_test(row)), row) for row in own],
            )


def _runs(rows: Sequence[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """Split a file that was appended to. A repeated test or another build starts a new run."""
    runs: list[dict[str, dict[str, Any]]] = []
    build = None
    for row in rows:
        key = repr([row["model_filename"], _setup(row), _shape(row)])
        if not runs or key in runs[-1] or row["build_commit"] != build:
            runs.append({})
        runs[-1][key], build = row, row["build_commit"]
    return [list(run.values()) for run in runs]


def _test(row: dict[str, Any]) -> _Test:
    return msgspec.convert(row, _Test, strict=False)


def _setup(row: dict[str, Any]) -> dict[str, Any]:
    test, others = _test(row), {*_HEADER, *_RESULTS, *_Test.__struct_fields__}
    # A switch is true or false in the JSON formats, and 1 or 0 in the CSV.
    texts = {key: str(int(it) if isinstance(it, bool) else it) for key, it in row.items()}
    changed = [
        f"{key}={text}"
        for key, text in sorted(texts.items())
        if key not in others and text not in _DEFAULTS.get(key, ("0",))
    ]
    return {
        "dtype": _dtype(row["model_type"]),
        "threads": test.n_threads,
        **({"backend": test.backends} if test.backends else {}),
        **({"config": " ".join(changed)} if changed else {}),
    }


def _dtype(description: str) -> str:
    """Return the quantisation in a description such as `llama 8B Q4_K - Medium`."""
    for words, name in _RENAMED.items():
        description = description.replace(words, name)
    match = _TYPE.match(description)
    return dtype_name("_".join(filter(None, match.groups()))) if match else "unknown"


def _shape(row: dict[str, Any]) -> dict[str, Any]:
    test = _test(row)
    return {
        "prompt_tokens": test.n_prompt,
        "gen_tokens": test.n_gen,
        "context_tokens": test.n_depth,
        "concurrency": 1,
    }


def _metrics(test: _Test) -> dict[str, Metric]:
    if not (tokens := test.n_prompt + test.n_gen):
        return {}
    name, definition = _METRICS[test.n_prompt > 0, test.n_gen > 0]
    # The CSV has only the mean time.
    values = [tokens * 1e9 / each for each in test.samples_ns or [test.avg_ns]]
    return {name: Metric("tok/s", "higher", values, definition)}
