"""`edge-harness history list`, `merge`, `import`, `export` and `schema`"""

import argparse
import json
import os
import statistics
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from ...config.secrets import scrub_labels, scrub_record, secret_values
from ...errors import BadInput, ExitStatus
from ...machine.laptop import host_name
from ...results.compare.runs import SETUP_PARAMS
from ...results.export import to_csv
from ...results.history import writing as history
from ...results.history.imported import Origin
from ...results.history.importers import import_file
from ...results.history.reading import Entry, as_object, read_history
from ...results.key_metrics import SPEEDS
from ...results.record import json_schema, to_json, to_plain
from ...results.wording import counted, describe_model, describe_test, number, one_line
from ...routes.table import Config
from ..output_files import replace_file
from ..progress import showing_progress
from ..result import Result


def list_records(config: Config, arguments: argparse.Namespace) -> Result:
    with showing_progress():
        records = read_history(existing(config.settings.history))
        matching = (each for each in records if _is_listed(each[0], arguments))
        # To save memory, keep each record's JSON only when --json needs it.
        listed = deque(
            ((_row(entry), text if arguments.json else None) for entry, text in matching),
            arguments.last,
        )
    # Columns are aligned by hand: a rich table takes over a minute for 100,000 records.
    rows = [list(map(one_line, row)) for row, _ in listed]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print(f"{counted(len(listed), 'record')}.")
    return ExitStatus.PASSED, {"records": [msgspec.json.decode(text) for _, text in listed if text]}


def merge(config: Config, arguments: argparse.Namespace) -> Result:
    target = config.settings.history
    # A damaged file inside a folder is skipped, so that the other hosts' files are still merged.
    files = {it: it == path for path in arguments.files for it in _histories_at(path, target)}
    records = (each for file, is_named in files.items() for each in read_history(file, is_named))
    lines = (text for entry, text in records if is_chosen(entry, arguments))
    with showing_progress():
        return _add(target, lines, arguments)


def import_runs(config: Config, arguments: argparse.Namespace) -> Result:
    settings = config.settings
    here, labels = settings.host or host_name(), scrub_labels(settings.label)
    origin = Origin(here, arguments.host, arguments.as_route, settings.variant, labels)
    records = []
    with showing_progress():
        for path in arguments.files:
            if path.exists() and settings.history.exists() and path.samefile(settings.history):
                raise BadInput(f"{path} cannot be imported into itself. Name another --history.")
            if not (found := import_file(path, origin)):
                raise BadInput(
                    f"{path} is not the output of llama-bench (-o json, jsonl or csv), "
                    "llama-benchy (--format json) or mjolnir (history.jsonl). "
                    'For an edge-harness history, use "edge-harness history merge".'
                )
            records += found
        secrets = secret_values(settings.label)
        lines = [to_json(scrub_record(to_plain(record), secrets)).decode() for record in records]
        return _add(settings.history, lines, arguments)


def export(config: Config, arguments: argparse.Namespace) -> Result:
    source, output = existing(config.settings.history), arguments.output
    if output.suffix.lower() != ".csv" or (os.path.exists(output) and output.samefile(source)):
        raise BadInput(f"Cannot export to {output}. Name a .csv file that is not the history.")
    with showing_progress():
        entries: Iterable[Entry] = (
            it for it, _ in read_history(source) if _is_listed(it, arguments)
        )
        text, rows = to_csv(deque(entries, arguments.last) if arguments.last else entries)
    try:
        replace_file(output, text)
    except OSError as error:
        raise BadInput(f"Cannot write {output} ({error.strerror}). Name another file.") from None
    print(f"Wrote {counted(rows, 'row')} to {output}.")
    return ExitStatus.PASSED, {"output": output, "rows": rows}


def schema(_: Config, __: argparse.Namespace) -> Result:
    print(json.dumps(json_schema(), indent=2))
    return ExitStatus.PASSED, json_schema()


def existing(path: Path) -> Path:
    """Return the path, or raise BadInput if the history does not exist."""
    if not os.path.exists(path):
        raise BadInput(
            f'There is no history at {path}. Run "edge-harness accept" or "edge-harness bench" '
            "first, or name one with --history."
        )
    return path


def is_chosen(entry: Entry, arguments: argparse.Namespace) -> bool:
    """Return whether the record passes the --host and --route filters."""
    hosts, routes = arguments.only_hosts, arguments.only_routes
    on_route = not routes or entry.route in routes or "all" in routes
    return on_route and (not hosts or entry.host in hosts)


def _is_listed(entry: Entry, arguments: argparse.Namespace) -> bool:
    filters = {
        "model": arguments.only_models,
        "name": arguments.only_names,
        "kind": arguments.only_kinds,
        "outcome": arguments.only_outcomes,
    }
    runs = tuple(arguments.only_runs)
    return (
        is_chosen(entry, arguments)
        and all(not wanted or getattr(entry, key) in wanted for key, wanted in filters.items())
        and (not runs or entry.run_id.startswith(runs) or entry.run_id.endswith(runs))
        and (not arguments.since or entry.ts >= arguments.since)
    )


def _row(entry: Entry) -> tuple[str, ...]:
    evidence, params = as_object(entry.evidence), as_object(entry.params)
    workload = {key: value for key, value in params.items() if key not in SETUP_PARAMS}
    marks = ["dirty"] if entry.window and not entry.window.clean else []
    marks += ["emulated"] if params.get("emulated") else []
    outcome = ", ".join([str(evidence.get("verdict") or entry.outcome), *marks])
    note = one_line(str(entry.reason or evidence.get("summary") or ""), 80)
    model, test = describe_model(entry.model or "", params), describe_test(entry.name, workload)
    return entry.run_id, entry.host, entry.route, model, test, outcome, _speed(entry), note


def _speed(entry: Entry) -> str:
    """Return the median of the record's main speed metric, or "" if it has none."""
    metrics = entry.metrics or {}
    for name in SPEEDS:
        if (it := metrics.get(name)) and (values := [v for v in it.values or () if v is not None]):
            return f"{name} {number(statistics.median(values))}"
    return ""


def _histories_at(path: Path, target: Path) -> Iterator[Path]:
    if not os.path.exists(path):
        raise BadInput(f"There is no file {path}. Name a history, or a folder of histories.")
    files = sorted(path.rglob("*.jsonl")) if path.is_dir() else [path]
    return (file for file in files if not (target.exists() and file.samefile(target)))


def _add(target: Path, lines: Iterable[str], arguments: argparse.Namespace) -> Result:
    records: list[Any] = []
    added = duplicates = 0
    for text, is_new in history.merge(target, lines):
        added, duplicates = added + is_new, duplicates + (not is_new)
        if is_new and arguments.json:
            records.append(msgspec.json.decode(text))
    print(f"Added {counted(added, 'record')} to {target}; {duplicates:,} were already there.")
    return ExitStatus.PASSED, {"records": records, "added": added, "duplicates": duplicates}
