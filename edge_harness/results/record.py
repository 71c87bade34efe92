"""The record: one line of the history. docs/history.md describes each key."""

import secrets
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from ..machine.laptop import now

SCHEMA = 1
NOT_APPLICABLE = "not_applicable"
"""The `skip_code` in the evidence of a criterion that does not apply to the route."""
MAX_DEPTH = 100
"""The nesting that is kept. Deeper data would exceed Python's recursion limit in later steps."""
_TOO_DEEP = "[nested too deeply]"

Kind = Literal["criterion", "benchmark", "run"]
Outcome = Literal["passed", "failed", "skipped", "error"]


_Sample = Annotated[float, msgspec.Meta(extra_json_schema={"type": ["number", "null"]})]
_Time = Annotated[str, msgspec.Meta(extra_json_schema={"format": "date-time"})]


class Metric(msgspec.Struct, omit_defaults=True):
    """A metric's raw samples. Only metrics with the same definition are compared."""

    unit: str
    better: Literal["higher", "lower"]
    values: list[_Sample]
    definition: str | None = None


class Record(msgspec.Struct, kw_only=True):
    """One line of an edge-harness history: a criterion, a benchmark, or the end of a run."""

    schema: int = SCHEMA
    kind: Kind
    run_id: str
    ts: _Time = msgspec.field(default_factory=lambda: now().isoformat(timespec="seconds"))
    host: str
    route: str
    model: str
    name: str
    outcome: Outcome
    reason: str | None = None
    markers: list[str] = []
    params: dict[str, Any] = {}
    metrics: dict[str, Metric] = {}
    window: dict[str, Any] | None = None
    evidence: dict[str, Any] = {}
    environment: dict[str, Any] = {}


def json_schema() -> dict[str, Any]:
    schema = msgspec.json.schema(Record)
    record, keys = schema["$defs"]["Record"], Record.__struct_fields__
    # `schema` and `ts` have defaults in Python, but every written line contains them.
    record["required"] = list(keys[: keys.index("outcome") + 1])
    record["properties"]["schema"] = {"const": SCHEMA}
    metrics = record["properties"]["metrics"]
    metrics["additionalProperties"] = {"anyOf": [metrics["additionalProperties"], {"type": "null"}]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def new_run_id() -> str:
    """Return a run id that is unique across hosts and sorts by time."""
    return f"{now():%Y%m%dT%H%M%SZ}-{secrets.token_hex(4)}"


def to_plain(data: object) -> Any:
    """Convert dataclasses, arrays, paths and other objects to dicts, lists and scalars."""
    return msgspec.to_builtins(data, str_keys=True, enc_hook=_convert)


def to_json(data: object) -> bytes:
    """Encode as strict JSON, in which NaN and infinity become null."""
    return msgspec.json.encode(within_limits(to_plain(data)))


def to_storable(data: object) -> Any:
    """Convert a test's value to plain data that a record can hold, however deeply it is nested."""
    try:
        return within_limits(to_plain(data))
    except RecursionError:
        return _TOO_DEEP


def canonical(text: str | bytes) -> bytes:
    """Normalise the spacing, key order and number format, so that equal JSON has equal bytes."""
    return msgspec.json.encode(_NUMBERS_BY_VALUE.decode(text), order="sorted")


def _by_value(digits: str) -> float:
    number = float(digits)
    return int(number) if number.is_integer() else number


_NUMBERS_BY_VALUE = msgspec.json.Decoder(float_hook=_by_value)


def _convert(value: Any) -> object:
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    return str(value) if isinstance(value, Path) else repr(value)


def within_limits(data: Any, depth: int = MAX_DEPTH) -> Any:
    """Cut plain data below `depth` levels, and replace characters that JSON cannot encode."""
    if not isinstance(data, dict | list | tuple):
        return data.encode(errors="replace").decode() if isinstance(data, str) else data
    if not depth:
        return _TOO_DEEP
    if isinstance(data, dict):
        return {within_limits(key): within_limits(it, depth - 1) for key, it in data.items()}
    return [within_limits(item, depth - 1) for item in data]
