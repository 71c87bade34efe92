"""Another tool's run, and its conversion to records."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from ..record import Metric, Record, canonical, to_json


@dataclass(frozen=True)
class Origin:
    """The host, route and labels to record, which an imported file may not contain."""

    default_host: str
    host: str | None = None
    route: str | None = None
    variant: str | None = None
    labels: dict[str, str] | None = None


@dataclass(frozen=True, kw_only=True)
class ImportedSweep:
    """Another tool's measurements of one model with one setup."""

    tool: str
    version: str | None = None
    ts: str
    identity: object
    """The data that the run's id is computed from, so that a second import adds nothing."""
    host: str | None = None
    route: str = "server"
    model: str
    params: dict[str, Any]
    window: dict[str, Any] | None = None
    header: dict[str, Any]
    """What the tool wrote about the whole run."""
    cells: list[tuple[dict[str, Any], dict[str, Metric], dict[str, Any]]]
    """Each cell's params, its metrics, and the cell as the tool wrote it."""

    def records(self, origin: Origin) -> Iterator[Record]:
        when = datetime.fromisoformat(self.ts)
        when = when.astimezone(UTC) if when.tzinfo else when.replace(tzinfo=UTC)
        digest = hashlib.sha256(canonical(to_json(self.identity))).hexdigest()[:8]
        params = {**self.params, **({"variant": origin.variant} if origin.variant else {})}
        shared: dict[str, Any] = {
            "run_id": f"{when:%Y%m%dT%H%M%SZ}-{digest}",
            "ts": when.isoformat(timespec="seconds"),
            "host": origin.host or self.host or origin.default_host,
            "route": origin.route or self.route,
            "model": self.model,
            "window": self.window,
            "environment": {"versions": {self.tool: self.version}, "labels": origin.labels or {}},
        }
        for shape, metrics, cell in self.cells:
            yield Record(
                kind="benchmark",
                name="sweep",
                outcome="passed" if metrics else "skipped",
                reason=None if metrics else f"{self.tool} has no measurements for this cell.",
                params={**params, **shape},
                metrics=metrics,
                evidence={"imported_from": self.tool, "source": cell},
                **shared,
            )
        yield Record(
            kind="run",
            name="benchmarks",
            outcome="passed",
            params=params,
            # The harness did not observe this run, so the run has no verdict.
            evidence={"verdict": None, "imported_from": self.tool, "source": self.header},
            **shared,
        )
