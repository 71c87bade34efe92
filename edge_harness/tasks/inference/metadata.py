"""Read the labels in the hub's metadata.csv or metadata.jsonl, as spreadsheets save them too."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from ...config.textfile import read_text
from ...errors import BadInput

METADATA_FILES = ("metadata.csv", "metadata.jsonl")

_MAX_BYTES = 256 << 20
_HEADER = re.compile(r"""^(.*[,;\t])?[ "]*file[_ ]?name[ "]*([,;\t].*)?$""", re.I | re.M)


def read_metadata(path: Path, columns: Sequence[str]) -> dict[str, str]:
    """Return each file's label, from the first of `columns` that its row has."""
    labels: dict[str, str] = {}
    try:
        text = read_text(path, _MAX_BYTES)
        for row in _csv_rows(text) if path.suffix.lower() == ".csv" else _json_rows(text):
            row = {str(key).strip().lower().replace(" ", "_"): value for key, value in row.items()}
            column = next((it for it in columns if it in row), None)
            if not column or not isinstance(name := row.get("file_name", row.get("filename")), str):
                raise ValueError(f"a row has only {', '.join(row)}")
            file = PurePosixPath(name.strip().replace("\\", "/"))
            if file.is_absolute() or ".." in file.parts or ":" in str(file)[:2]:
                raise ValueError(f"{name} is outside the folder")
            value = "" if row[column] is None else row[column]
            label = value.strip() if isinstance(value, str) else json.dumps(value)
            if label and labels.setdefault(str(file), label) != label:
                raise ValueError(f"{name} has two labels")
        if not labels:
            raise ValueError("no row has a label")
    except (ValueError, RecursionError) as error:
        remedy = f"Each row needs a file_name and one of: {', '.join(columns)}."
        raise BadInput(f"Cannot use {path}: {error}. {remedy}") from None
    return labels


def _csv_rows(text: str) -> Iterator[dict[str, object]]:
    if not (header := _HEADER.search(text)):  # A spreadsheet can have a title above it.
        raise ValueError("it has no header with file_name")
    separator, above = max(",;\t", key=header[0].count), text.count("\n", 0, header.start())
    # In strict mode, a quote that is never closed is an error. Otherwise it swallows later rows.
    table = io.StringIO(re.sub(r'" +$', '"', text[header.start() :], flags=re.M))
    rows = csv.DictReader(table, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in rows:
            if any(map(str.strip, row.get(None) or ())):
                line = above + rows.line_num
                raise ValueError(f'line {line} has too many columns; quote its "{separator}"')
            if any(it.strip() for key, it in row.items() if key and it):  # Not only separators.
                yield {**row}
    except csv.Error as error:
        raise ValueError(
            f"check the quotes in line {above + rows.line_num + 1} ({error})"
        ) from None


def _json_rows(text: str) -> Iterator[dict[str, object]]:
    for number, line in enumerate(text.split("\n"), 1):
        try:
            row = json.loads(line) if line.strip() else {}
        except ValueError:
            row = None
        if not isinstance(row, dict):
            raise ValueError(f"line {number} is not a JSON object")
        if row:
            yield row
