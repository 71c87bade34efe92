"""Read placement and memory from a criterion's evidence, which may be absent or malformed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from ..wording import clipped, one_line
from .fleet import Row

_MAX_ITEMS = 16
_MAX_DEPTH = 8
_BUDGET_TERMS = {"weights_bytes": "weights", "kv_bytes": "KV cache"}


@dataclass(frozen=True)
class PlacementShare:
    """The fraction of one graph's work that ran on the route's device."""

    row: Row
    part: str
    fraction: float | None
    basis: str
    provider: str
    cpu_ops: str


@dataclass(frozen=True)
class Footprint:
    """A case's peak memory and its budget."""

    row: Row
    peak_bytes: float | None
    budget_bytes: float
    terms: dict[str, float]


def shares_of(row: Row) -> list[PlacementShare]:
    evidence = row.evidence("placement")
    parts = {"decoder": evidence} if "fraction" in evidence else {}
    for name, report in _table(evidence.get("probe")).items():
        if placement := _table(_table(report).get("placement")):
            parts[f"probe {name}"] = placement
    for stage, own in _table(evidence.get("stages")).items():
        parts |= {f"{stage}, {name}": _table(it) for name, it in _table(own).items()}
    return [_share(row, part, placement) for part, placement in parts.items()][:_MAX_ITEMS]


def footprint_of(row: Row) -> Footprint | None:
    evidence = row.evidence("memory")
    if not (budget := amount(evidence.get("budget_bytes"))):
        return None
    stated = _table(evidence.get("budget"))
    sizes = ((name, amount(stated.get(key))) for key, name in _BUDGET_TERMS.items())
    terms = {name: size for name, size in sizes if size}
    return Footprint(row, amount(evidence.get("peak_bytes")), budget, terms)


def outline(evidence: dict[str, Any]) -> str:
    """Format the evidence as indented text, shortening long lists and strings."""
    return "\n".join(_lines({key: it for key, it in evidence.items() if key != "summary"}, 0))


def _lines(data: dict[str, Any], depth: int) -> Iterator[str]:
    for key, value in data.items():
        label = f"{'  ' * depth}{one_line(key, 80)}:"
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            more = {"…": f"{len(value) - _MAX_ITEMS} more"} if len(value) > _MAX_ITEMS else {}
            value = {**{str(at): item for at, item in enumerate(value[:_MAX_ITEMS], 1)}, **more}
        if isinstance(value, dict) and value and depth < _MAX_DEPTH:
            yield label
            yield from _lines(value, depth + 1)
        elif isinstance(value, float):
            yield f"{label} {value:.6g}"
        else:
            yield f"{label} {clipped(msgspec.json.encode(value).decode(), 400)}"


def _share(row: Row, part: str, placement: dict[str, Any]) -> PlacementShare:
    listed = placement.get("cpu_ops")
    ops = [op for op in listed if isinstance(op, dict)] if isinstance(listed, list) else []
    fraction = amount(placement.get("fraction"))
    return PlacementShare(
        row,
        part,
        None if fraction is None else min(fraction, 1),
        basis=str(placement.get("basis") or "work"),
        provider=str(placement.get("provider") or ""),
        cpu_ops=one_line(", ".join(f"{op.get('count')} {op.get('op')}" for op in ops), 120),
    )


def _table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def amount(value: Any) -> float | None:
    """Return the value if it is a number that can be shown as a size or a share."""
    return value if type(value) in (int, float) and 0 <= value < 1e30 else None
